"""MEFE on the CPU, up to the features that `projection` multiplies, and its backward pass."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.cpu import context_kernels, edge_kernels, norm_kernels
from seafec.ops.cpu.launch import Address, inside
from seafec.ops.cpu.layout import scratch
from seafec.ops.cpu.patches import Grid, from_blocks
from seafec.ops.cpu.scales import TILE, Maps
from seafec.ops.cpu.simd import LANES, ceil_div, padded
from seafec.ops.spec import Spec

Named = dict[str, Any]
REDUCE, SPREAD, GATE = range(3)  # the stages that end in a norm
_POOLED = "reduced", "hidden", "spread", "context"


def maps_of(spec: Spec, grid: Grid) -> Maps:
    tiles = ceil_div(grid.out_height, TILE), ceil_div(grid.out_width, TILE)
    return Maps(
        grid.batch, grid.out_height, grid.out_width, len(spec.scales), spec.each, padded(spec.each), spec.grid, *tiles
    )


def kept_shapes(spec: Spec, batch: int, height: int, width: int) -> dict[str, tuple[int, ...]]:
    cells, pitch = batch * sum(spec.cells(height, width)), padded(spec.each)
    return {
        "affine": (3, 4, len(spec.scales) * pitch),
        "pooled": (cells, padded(spec.channels)),
        **dict.fromkeys(_POOLED, (cells, pitch)),
        "mixed": (batch * height * width, len(spec.scales) * pitch),
    }


def affine_of(kept: Named, stage: int, maps: Maps, index: int = 0) -> Address:
    return inside(kept["affine"], (4 * stage * maps.scales + index) * maps.pitch)


def forward(spec: Spec, grid: Grid, maps: Maps, x: Tensor, weights: Named, norms: Tensor) -> Named:
    """What the projection and the backward pass need. A batch's statistics go into `norms`."""
    kept = {name: scratch(*shape) for name, shape in kept_shapes(spec, maps.batch, maps.height, maps.width).items()}
    reduced, hidden, spread, context = (kept[name] for name in _POOLED)
    scales, stripes, first = (
        list(spec.scales),
        maps.batch * maps.tiles_down,
        norms.shape[1] - 3 * maps.scales * maps.each,
    )
    fold = kept["affine"], inside(norms, first), norms.shape[1], list(spec.eps[spec.normed :])

    def settle_norms(stage: int, rows: Tensor) -> None:
        for norm in _norms(spec, maps, stage) if any(spec.batched) else ():
            if norm.batched:
                _write_statistics(norms, norm, rows[norm.rows], maps)
                norm_kernels.fold(1, *fold, 1, stage, maps)

    norm_kernels.fold(1, *fold, 3, 0, maps)
    context_kernels.pool_and_reduce(stripes, reduced, kept["pooled"], x, weights["reduce"], scales, grid, maps)
    settle_norms(REDUCE, reduced)
    norm_kernels.rectify(stripes, hidden, reduced, affine_of(kept, REDUCE, maps), scales, maps)
    context_kernels.spread(stripes, spread, hidden, weights["spread"], False, hidden, hidden, scales, maps)
    settle_norms(SPREAD, spread)
    norm_kernels.rectify(stripes, context, spread, affine_of(kept, SPREAD, maps), scales, maps)
    edge_kernels.mix_edges(
        stripes * maps.tiles_across, kept["mixed"], context, weights["edge"], weights["mix"], scales, maps
    )
    settle_norms(GATE, kept["mixed"])
    return kept


def backward(
    spec: Spec, grid: Grid, maps: Maps, weights: Named, kept: Named, scale: float, dy: Tensor, dx: Tensor, grads: Named
) -> Tensor:
    """Write `dx`, fill `grads`, and return the gradient of `scale`."""
    scales, stripes, each = list(spec.scales), maps.batch * maps.tiles_down, maps.each
    context, mixed, tiles = kept["context"], kept["mixed"], stripes * maps.tiles_across
    d_features, work, d_filtered, filtered = (scratch(*mixed.shape) for _ in range(4))

    fuse = weights["fuse"].view(-1, maps.scales, each)
    edge_kernels.enhance(
        ceil_div(len(mixed), norm_kernels.ROWS), work, context, mixed, affine_of(kept, GATE, maps), scales, maps
    )
    d_fuse = (dy.T @ work).view(-1, maps.scales, maps.pitch)[:, :, :each]
    torch.mul(d_fuse, scale, out=grads["fuse"].view(fuse.shape))
    torch.mm(dy, F.pad(fuse * scale, (0, maps.pitch - each)).flatten(1), out=d_features)

    _norms_backward(spec, maps, GATE, kept, mixed, d_features, work, grads)
    d_mixed, mix = work.chunk(maps.scales, 1), F.pad(weights["mix"].view(-1, each, each), (0, maps.pitch - each) * 2)
    for rows, weight, out in zip(d_mixed, mix, d_filtered.chunk(maps.scales, 1), strict=True):
        torch.mm(rows, weight, out=out)
    sums = scratch(tiles, maps.scales, maps.pitch // LANES, 9, LANES)
    edge_kernels.edges_backward(tiles, d_features, filtered, sums, d_filtered, context, weights["edge"], scales, maps)
    grads["edge"].view(-1, each, 9).copy_(from_blocks(sums.sum(0), each))
    for rows, inputs, out in zip(
        d_mixed, filtered.chunk(maps.scales, 1), grads["mix"].view(-1, each, each), strict=True
    ):
        out.copy_((rows.T @ inputs)[:each, :each])

    d_spread, d_reduced, sums = scratch(*context.shape), scratch(*context.shape), sums[:stripes]
    edge_kernels.upsample_backward(stripes, d_spread, d_features, scales, maps)
    _norms_backward(spec, maps, SPREAD, kept, kept["spread"], d_spread, d_spread, grads)
    context_kernels.spread(stripes, d_reduced, d_spread, weights["spread"], True, kept["hidden"], sums, scales, maps)
    grads["spread"].view(-1, each, 9).copy_(from_blocks(sums.sum(0), each).flip(2))
    _norms_backward(spec, maps, REDUCE, kept, kept["reduced"], d_reduced, d_reduced, grads)
    d_pooled, d_reduce = scratch(*kept["pooled"].shape), grads["reduce"].view(-1, each, grid.channels)
    for norm, weight, out in zip(_norms(spec, maps, REDUCE), weights["reduce"], d_reduce, strict=True):
        rows = d_reduced[norm.rows, :each]
        torch.mm(rows.T, kept["pooled"][norm.rows, : grid.channels], out=out)
        torch.mm(rows, F.pad(weight.flatten(1), (0, grid.pitch - grid.channels)), out=d_pooled[norm.rows])
    context_kernels.pool_backward(grid.batch * grid.height, dx, d_pooled, scales, grid, maps)
    return (d_fuse * fuse).sum()


class _Norm(NamedTuple):
    scale: int  # the index of its first
    scales: int
    rows: slice
    first_channel: int  # among those of all the layer's norms
    batched: bool


def _norms(spec: Spec, maps: Maps, stage: int) -> list[_Norm]:
    entry = stage * maps.scales
    first, batched = (
        spec.normed * spec.channels * spec.geometry.taps + entry * maps.each,
        spec.batched[spec.normed + entry :],
    )
    if stage == GATE:
        return [_Norm(0, maps.scales, slice(None), first, batched[0])]
    bounds = pairwise(accumulate((maps.batch * cells for cells in spec.cells(maps.height, maps.width)), initial=0))
    return [
        _Norm(index, 1, slice(*rows), first + index * maps.each, batched[index]) for index, rows in enumerate(bounds)
    ]


def _write_statistics(norms: Tensor, norm: _Norm, rows: Tensor, maps: Maps) -> None:
    count, pitch = rows.shape
    sums = scratch(ceil_div(count, norm_kernels.ROWS), 2, pitch)
    norm_kernels.sum_deviations(sums.shape[0], sums, rows, count, pitch)
    means, variances = (inside(norms, row * norms.shape[1] + norm.first_channel) for row in (2, 3))
    norm_kernels.finish_statistics(1, means, variances, sums, count, pitch, maps.each, norm.scales)


def _norms_backward(
    spec: Spec, maps: Maps, stage: int, kept: Named, inputs: Tensor, upstream: Tensor, out: Tensor, grads: Named
) -> None:
    """Take `upstream` back through a stage's activation and norms, into `out`."""
    for norm in _norms(spec, maps, stage):
        rows = inputs[norm.rows]
        count, pitch = rows.shape
        affine = affine_of(kept, stage, maps, norm.scale), maps.scales * maps.pitch
        given, tasks = (
            (rows, upstream[norm.rows], *affine, count, pitch, stage == GATE),
            ceil_div(count, norm_kernels.ROWS),
        )
        sums = scratch(tasks, 2, pitch)
        norm_kernels.sum_gradients(tasks, sums, *given)
        totals = sums.sum(0)
        norm_kernels.input_gradients(tasks, out[norm.rows], totals, norm.batched / count, *given)
        target = grads["norms"].narrow(1, norm.first_channel, norm.scales * maps.each).unflatten(1, (norm.scales, -1))
        target.copy_(totals.view(2, norm.scales, -1)[:, :, : maps.each])
