"""Run an unmodified layer's own equation in little memory: a slice at a time, and again in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seafec.ops.folding import batch_statistics, folded
from seafec.ops.norms import shares_statistics
from seafec.ops.spec import ceil_div
from seafec.ops.unmodified import stand_in

#: The values in a map that is worth slicing or recomputing. A GPU passes over fewer in the time of a launch.
LARGE = 2**23


def recomputed(layer: Any, x: Tensor) -> Tensor:
    """`layer.reference(x)`, saving only `x` for the backward pass."""
    # A second run would repeat the norms' exchanges or, in a compiled graph, their updates.
    if not torch.is_grad_enabled() or shares_statistics(layer) or torch.compiler.is_compiling():
        return layer.reference(x)
    runs, again = iter([layer]), stand_in(layer)
    return _checkpoint(lambda x: next(runs, again).reference(x), x)


def scarf(layer: Any, x: Tensor) -> Tensor:
    """SCARF in slices whose maps, of a value for every tap, are about the size of `x`."""
    if torch.compiler.is_compiling():  # slices would multiply the graph, and tie it to one size
        if shares_statistics(layer):
            return layer.reference(x)
        return _checkpoint(
            lambda *tensors: _with_weights(layer, *tensors), x, *folded(layer, *batch_statistics(layer, x, 1))
        )
    geometry, limit = layer.geometry, max(x.numel(), LARGE)
    each = x.shape[1] * geometry.taps * geometry.output_size(x.shape[2]) * geometry.output_size(x.shape[3])
    filters, shifts, slope = folded(layer, *batch_statistics(layer, x, max(ceil_div(len(x) * each, limit), 1)))
    twin = stand_in(layer)
    twin.expand, twin.norm = stand_in(layer.expand, nn.Conv2d, weight=filters, bias=shifts), None
    twin.act = stand_in(layer.act, nn.PReLU, weight=slope)
    if each > 1.5 * limit and len(x):
        return _joined([_by_channels(twin, image, ceil_div(each, limit)) for image in x.split(1)])
    parts = x.split(max(limit // each, 1)) if len(x) * each > limit else [x]
    return _joined([_checkpoint(lambda part: twin.reference(part.contiguous()), part) for part in parts])


def _with_weights(layer: Any, x: Tensor, filters: Tensor, shifts: Tensor, slope: Tensor) -> Tensor:
    """SCARF with its norm folded, for torch.compile, which cannot follow the making of a stand-in."""
    _, stride, padding, dilation = layer.geometry
    features = F.prelu(F.conv2d(x, filters, shifts, stride, padding, dilation, layer.in_channels), slope)
    return layer.project(layer.attention(x) * features, layer.gate(features.mean((2, 3))))


def _by_channels(layer: Any, x: Tensor, count: int) -> Tensor:
    """SCARF treats channels alone up to its gate, which takes a first pass, and its projection, which adds them."""
    unit = 1 if layer.groups == 1 else layer.in_channels // layer.groups
    width, taps = ceil_div(layer.in_channels // unit, count) * unit, layer.geometry.taps
    parts = x.split(width, 1)
    slices = [_narrowed(layer, index * width, part.shape[1]) for index, part in enumerate(parts)]

    def means(narrow: Any, part: Tensor) -> Tensor:
        return narrow.features(part.contiguous()).mean((2, 3))

    def output(narrow: Any, part: Tensor, gate: Tensor) -> Tensor:
        part = part.contiguous()
        return narrow.project(narrow.attention(part) * narrow.features(part), gate)

    pairs = list(zip(slices, parts, strict=True))
    gates = layer.gate(torch.cat([_checkpoint(means, *pair) for pair in pairs], 1)).split(width * taps, 1)
    outputs = (_checkpoint(output, *pair, gate) for pair, gate in zip(pairs, gates, strict=True))
    return sum(outputs, next(outputs)) if layer.groups == 1 else torch.cat(list(outputs), 1)


def _narrowed(layer: Any, start: int, channels: int) -> Any:
    """A SCARF over some of the channels of `layer`. With groups, they are whole ones."""
    narrow, taps, weight = stand_in(layer), layer.geometry.taps, layer.project.weight
    rows = slice(start * taps, (start + channels) * taps)
    narrow.attend = stand_in(layer.attend, weight=layer.attend.weight[rows])
    narrow.expand = stand_in(layer.expand, weight=layer.expand.weight[rows], bias=layer.expand.bias[rows])
    narrow.in_channels = narrow.attend.groups = narrow.expand.groups = channels
    if layer.groups == 1:
        weight = weight.unflatten(1, (taps, -1))[:, :, start : start + channels].flatten(1, 2)
    else:
        weight = weight.narrow(0, *(n * layer.out_channels // layer.in_channels for n in (start, channels)))
    narrow.project = stand_in(layer.project, weight=weight)
    narrow.project.groups = max(channels * layer.groups // layer.in_channels, 1)
    return narrow


def _checkpoint(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=torch.compiler.is_compiling())


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
