"""The layers' equations, rearranged for ONNX Runtime and OpenVINO in standard operators.

Both have quick kernels for plain depthwise convolutions, and fuse a LeakyRelu or a sum into a convolution. So SCARF
runs one tap at a time, and norms and constant factors are folded into the weights. TorchScript's ONNX exporter also
lets us read the weights as numbers and write single operators, which MEFE's graph needs.
"""

from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops import resample
from seafec.ops.describe import branches
from seafec.ops.folding import fold_norm, folded
from seafec.ops.torch_private import untraced
from seafec.ops.unmodified import why_modified

#: ONNX Runtime's quick kernels take channels in blocks of 8 or 16, so MEFE's are padded with zero weights.
BLOCK = 16

Term = tuple[Tensor, Tensor, int]  # a map, and the weight and groups of the 1x1 convolution that it ends in


def record(layer: Any, x: Tensor) -> Tensor:
    """`layer.reference(x)` for a traced `x`: rearranged if it is bound for a runtime and the layer is unmodified."""
    scarf, mefe = branches(layer)
    tracing, onnx = torch.jit.is_tracing(), torch.onnx.is_in_onnx_export()
    if not (tracing or onnx) or x.dtype != torch.float32:
        return layer.reference(x)
    if why_modified(layer) or any(part.training for part in layer.modules()):
        return layer.reference(x)
    if not (tracing and onnx):
        return _sum(_scarf_terms(layer, x, 1.0, False)) if layer is scarf else layer.reference(x)
    scarf_weight = mefe_weight = 1.0
    if layer is not scarf and layer is not mefe:
        with untraced():
            scarf_weight = float(layer.alpha / layer.start_logit.sigmoid() if scarf.norm is None else layer.alpha)
            mefe_weight = float(1 - layer.alpha)
    terms = [] if scarf is None else _scarf_terms(scarf, x, scarf_weight, True)
    terms += [] if mefe is None else [_mefe_term(mefe, x, mefe_weight)]
    if len(terms) == 2 and layer.groups == 1:
        # A 1x1 layer ends in one convolution, into which the host's norm folds. With more taps, the copy costs more.
        with untraced():
            weight = torch.cat([weight for _, weight, _ in terms], 1)
        terms = [(torch.cat([part for part, _, _ in terms], 1), weight, 1)]
    return _sum(terms)


def _sum(terms: list[Term]) -> Tensor:
    return reduce(torch.add, (F.conv2d(part, weight, groups=groups) for part, weight, groups in terms))


def _scarf_terms(layer: Any, x: Tensor, weight: float, constant: bool) -> list[Term]:
    """Each tap's share of `weight * layer(x)`. With `constant`, the weights enter the graph as folded numbers."""
    (size, stride, padding, dilation), channels, count = layer.geometry, layer.in_channels, layer.geometry.taps
    with untraced() if constant else nullcontext():
        weights, biases, slope = folded(layer)
        filters, shifts = (
            _by_tap(weights.reshape(channels, count, 1, size, size)),
            _by_tap(biases.view(channels, count)),
        )
        project = _by_tap(weight * layer.project.weight.reshape(layer.out_channels, count, -1, 1, 1))
        attend = -layer.attend.weight.reshape(channels, count, 1, 1)
        factors, highest, lowest = _by_tap(attend), attend.amax(1), attend.amin(1)
        leak = float(slope) if constant else 0.0
        order = resample.arange(channels * count, shifts[0])

    features = [F.conv2d(x, *pair, stride, padding, dilation, channels) for pair in zip(filters, shifts, strict=True)]
    # ONNX Runtime's own PRelu is slow.
    features = [F.leaky_relu(z, leak) if constant else z * slope + z.relu() * (1 - slope) for z in features]
    # After a Reshape, ONNX Runtime could not tell that the terms share their batch, and would not fuse their sum.
    means = torch.cat([F.adaptive_avg_pool2d(part, 1) for part in features], 1).flatten(1)
    gate = layer.gate(means.index_select(1, order.view(count, channels).T.flatten()))
    gates = gate.index_select(1, order.view(channels, count).T.flatten())[:, :, None, None].split(channels, 1)
    if count > 1:
        # Negated, like `attend`, or ONNX Runtime would make each product below a convolution and a change of layout.
        mean = -resample.patch_mean(x, size, stride, padding, dilation, training=False)
        top = torch.maximum(mean * highest, mean * lowest).detach()
        scores = [(mean * factor - top).exp() for factor in factors]
        inverse = reduce(torch.add, scores).reciprocal()
        features = [part * score * inverse for part, score in zip(features, scores, strict=True)]
    return [(features[tap] * gates[tap], project[tap], layer.groups) for tap in range(count)]


def _by_tap(weight: Tensor) -> list[Tensor]:
    return [weight[:, tap].clone(memory_format=torch.contiguous_format) for tap in range(int(weight.shape[1]))]


def _mefe_term(layer: Any, x: Tensor, weight: float) -> Term:
    """`weight * layer(x)`."""
    with untraced():
        width = layer.edge.in_channels
        each, spare = width // len(layer.scales), -width % BLOCK
        sizes = [each] * (len(layer.scales) - 1) + [each + spare]
        contexts = [
            (_fold(part.reduce, part.reduce_norm, size), _fold(part.spread, part.spread_norm, size))
            for part, size in zip(layer.context.values(), sizes, strict=True)
        ]
        edge, (mix, shift) = _padded(layer.edge.weight, width), _fold(layer.mix, layer.norm, width)
        mix = F.pad(torch.block_diag(*mix[:width].flatten(1).split(each)), [0, spare] * 2)[:, :, None, None]
        minus_edge, fuse = -edge, F.pad(weight * layer.fuse.weight, [0, 0, 0, 0, 0, spare])

    sides, stride = [layer.geometry.output_size(side) for side in x.shape[2:]], layer.geometry.stride
    if margin := layer.geometry.margin():
        x = F.pad(x, [margin] * 4)
    maps, grid = [], layer.pooling == "grid"
    for scale, size, (first, second) in zip(layer.scales, sizes, contexts, strict=True):
        y = resample.pool(x, scale, stride, layer.pooling) if grid else _WindowMeans.apply(x, scale * stride)
        y = F.conv2d(F.conv2d(y, *first).relu(), *second, padding=1, groups=size + -size % BLOCK).relu()
        y = F.interpolate(y, sides if grid else None, None if grid else float(scale), "bilinear")
        maps.append(_Crop.apply(y, x, size, stride))
    features = torch.cat(maps, 1)
    blurred = F.avg_pool2d(features, 3, 1, 1, count_include_pad=False)
    edges = [F.conv2d(*pair, padding=1, groups=width + spare) for pair in ((features, edge), (blurred, minus_edge))]
    return features + F.conv2d(edges[0] + edges[1], mix, shift).sigmoid(), fuse, 1


def _fold(conv: Any, norm: Any, channels: int) -> tuple[Tensor, Tensor]:
    weight, bias = fold_norm(conv.weight, norm)
    return _padded(weight, channels), _padded(bias, channels)


def _padded(weight: Tensor, channels: int) -> Tensor:
    """With zero rows, up to the whole blocks that hold `channels`."""
    return torch.cat([weight, weight.new_zeros(channels + -channels % BLOCK - len(weight), *weight.shape[1:])])


class _WindowMeans(torch.autograd.Function):
    """Torch says this with `ceil_mode`, for which OpenVINO refuses a window that is larger than the map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, window: int) -> Tensor:
        return F.avg_pool2d(x, window, ceil_mode=True, count_include_pad=False)

    @staticmethod
    def symbolic(graph: Any, x: Any, window: int) -> Any:
        sides, pads = [window] * 2, [0, 0, window - 1, window - 1]
        return graph.op("AveragePool", x, kernel_shape_i=sides, strides_i=sides, pads_i=pads, count_include_pad_i=0)


class _Crop(torch.autograd.Function):
    """The first channels of `y` at the size that a stride leaves of `x`, as one Slice with constant ends if it can."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, channels: int, stride: int) -> Tensor:
        return y[:, :channels, : -(-x.shape[2] // stride), : -(-x.shape[3] // stride)].clone()

    @staticmethod
    def symbolic(graph: Any, y: Any, x: Any, channels: int, stride: int) -> Any:
        def constant(*values: int) -> Any:
            return graph.op("Constant", value_t=torch.tensor(values))

        sides = (x.type().varyingSizes() or [None] * 4)[2:]
        if None in sides:
            sides = graph.op("Add", graph.op("Gather", graph.op("Shape", x), constant(2, 3)), constant(stride - 1))
            ends = graph.op("Concat", constant(channels), graph.op("Div", sides, constant(stride)), axis_i=0)
        else:
            ends = constant(channels, *(-(-side // stride) for side in sides))
        return graph.op("Slice", y, constant(0, 0, 0), ends, constant(1, 2, 3))
