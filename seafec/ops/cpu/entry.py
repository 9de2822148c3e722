"""The two passes of `seafec.ops.layer` on the CPU. They compute in float32 whatever the dtype."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from seafec.ops.cpu import mefe, scarf
from seafec.ops.cpu.launch import Address
from seafec.ops.cpu.layout import from_rows, new_map, scratch, to_rows
from seafec.ops.cpu.patches import Grid
from seafec.ops.cpu.projection import Output, project
from seafec.ops.cpu.scales import Maps
from seafec.ops.cpu.simd import padded
from seafec.ops.spec import Spec

NOTHING = Address(0)


def forward(spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    if any(spec.shared):
        raise ValueError("SyncBatchNorm shares statistics between GPUs only: use BatchNorm2d on the CPU")
    grid, maps = _layouts(spec, x.shape)
    rows, weights = to_rows(x), _weights(spec, tensors)
    # The norms' weights, biases, means and variances. The branches put a batch's statistics in place of the last two.
    norms = weights["gamma"] + weights["beta"] + weights["running_mean"] + weights["running_var"]
    kept = {"norms": torch.cat(norms).view(4, -1) if norms else scratch(4, 0)}
    scarf_scale, mefe_scale, _ = _blend(spec, weights)
    columns: tuple[Any, ...] = NOTHING, NOTHING, NOTHING, 0.0, NOTHING
    features: tuple[Any, ...] = NOTHING, NOTHING, NOTHING, NOTHING, 0.0, [0]
    if spec.scales:
        kept |= mefe.forward(spec, grid, maps, rows, weights, kept["norms"])
        affine = mefe.affine_of(kept, mefe.GATE, maps)
        features = kept["context"], kept["mixed"], affine, weights["fuse"], mefe_scale, list(spec.scales)
    if spec.span:
        kept |= scarf.forward(spec, grid, rows, weights, kept["norms"], scarf_scale)
        columns = rows, kept["table"], kept["gates"], weights["slope"], weights["project"]
    y = new_map(grid.batch, spec.outputs, grid.out_height, grid.out_width, channels_last)
    output = Output.of(grid.batch * grid.pixels, spec.outputs, spec.groups if spec.span else 0, channels_last)
    project(output.tiles * output.parts, Address(y.data_ptr()), output, grid, grid.taps, *columns, *features, maps)
    return [y.to(spec.dtype), _statistics(spec, grid, kept["norms"]), *kept.values()]


def backward(
    spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor], kept_list: list[Tensor], upstream: Tensor
) -> list[Tensor]:
    grid, maps = _layouts(spec, x.shape)
    weights, kept = _weights(spec, tensors), dict(zip(_kept_shapes(spec, x), kept_list, strict=True))
    sizes = spec.parameter_sizes()
    flat = torch.empty(sum(sizes.values()), dtype=torch.float32, device="cpu")
    grads = dict(zip(sizes, flat.split(list(sizes.values())), strict=True))
    grads["norms"] = flat[len(flat) - 2 * sizes["gamma"] :].view(2, -1)
    dy, dx = (
        to_rows(upstream).flatten(0, 2)[:, : spec.outputs],
        scratch(grid.batch, grid.height, grid.width, grid.pitch),
    )
    scarf_scale, mefe_scale, (scarf_slope, mefe_slope) = _blend(spec, weights)
    d_logit: Any = 0.0
    if spec.scales:
        d_logit += mefe_slope * mefe.backward(spec, grid, maps, weights, kept, mefe_scale, dy, dx, grads)
    else:
        dx.zero_()
    if spec.span:
        d_logit += scarf_slope * scarf.backward(spec, grid, to_rows(x), weights, kept, scarf_scale, dy, dx, grads)
    grads["logit"].fill_(d_logit)
    return [from_rows(dx, spec.channels, channels_last).to(x.dtype), flat]


def empty_kept(spec: Spec, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(shape, dtype=torch.float32) for shape in _kept_shapes(spec, x).values()]


def weights_dtype(tensors: list[Tensor]) -> torch.dtype:
    return torch.float32


def _kept_shapes(spec: Spec, x: Tensor) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"norms": (4, sum(spec.norm_widths()))}
    if spec.scales:
        shapes |= mefe.kept_shapes(spec, x.shape[0], *map(spec.geometry.output_size, x.shape[2:]))
    return shapes | (scarf.kept_shapes(spec, x.shape[0], padded(spec.channels)) if spec.span else {})


@lru_cache(1024)
def _layouts(spec: Spec, shape: torch.Size) -> tuple[Grid, Maps]:
    grid = Grid.of(shape[0], shape[1], shape[2], shape[3], spec.geometry)
    return grid, mefe.maps_of(spec, grid)


def _weights(spec: Spec, tensors: list[Tensor]) -> dict[str, Any]:
    weights = spec.by_name(
        [t if t.dtype is torch.float32 and t.is_contiguous() else t.float().contiguous() for t in tensors]
    )
    if spec.span:
        weights["slope"] = weights["slope"].item() + (not spec.normed)
    return weights


def _blend(spec: Spec, weights: dict[str, Any]) -> tuple[float, float, tuple[float, float]]:
    """The weights of SCARF and MEFE, and their derivatives by the logit."""
    if "logit" not in weights:
        return 1.0, 1.0, (0.0, 0.0)
    start = weights["start"].item()
    alpha, first = (0.5 + 0.5 * math.tanh(logit / 2) for logit in (start + weights["logit"].item(), start))
    divisor, slope = 1.0 if spec.normed else first, alpha * (1 - alpha)
    return alpha / divisor, 1 - alpha, (slope / divisor, -slope)


def _statistics(spec: Spec, grid: Grid, norms: Tensor) -> Tensor:
    """The batch means, then the unbiased variances."""
    if not any(spec.batched):
        return norms.new_zeros(2 * norms.shape[1])
    statistics = norms[2:].flatten().clone()
    variances = statistics[norms.shape[1] :].split(spec.norm_widths())
    counts = spec.norm_counts(grid.batch, grid.out_height, grid.out_width)
    torch._foreach_mul_(variances, [count / max(count - 1, 1) for count in counts])
    return statistics
