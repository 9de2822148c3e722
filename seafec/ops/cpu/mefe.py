"""MEFE's ops on the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seafec.ops.cpu import context_kernels, edge_kernels
from seafec.ops.cpu.edge_kernels import TILE, Maps, pooled_size
from seafec.ops.cpu.patches import ceil_div, from_blocks
from seafec.ops.cpu.simd import LANES


def upsample_edges(
    contexts: list[Tensor], filters: Tensor, scales: list[int], size: list[int], grid: bool
) -> list[Tensor]:
    batch, maps = len(contexts[0]), _maps(size, scales, len(filters), grid)
    outputs = [filters.new_empty((batch, *size, len(filters))) for _ in range(2)]
    edge_kernels.upsample_edges(_tiles(batch, maps), *outputs, _floats(contexts), filters, scales, maps)
    return [output.to(contexts[0].dtype) for output in outputs]


def upsample_edges_backward(
    grads: list[Tensor], kept: list[Tensor],
    contexts: list[Tensor], filters: Tensor, scales: list[int], size: list[int], grid: bool,
) -> list[Tensor]:  # fmt: skip
    batch, maps = len(contexts[0]), _maps(size, scales, len(filters), grid)
    tiles, blocks = _tiles(batch, maps), ceil_div(maps.each, LANES)
    d_features = filters.new_empty((batch, *size, len(scales), blocks * LANES))
    filter_sums = filters.new_empty((tiles, len(scales), blocks, 9, LANES))
    edge_kernels.edges_backward(
        tiles, d_features, filter_sums, *_floats(grads), _floats(contexts), filters, scales, maps
    )
    results = []
    for index, (context, scale) in enumerate(zip(contexts, scales, strict=True)):
        d_context = filters.new_zeros((*context.shape[:3], blocks * LANES))
        edge_kernels.upsample_backward(batch * context.shape[1], d_context, d_features, index, scale, maps)
        results.append(d_context[..., : maps.each].to(context.dtype).contiguous())
    return [*results, from_blocks(filter_sums.sum(0), maps.each).reshape(filters.shape).contiguous()]


def enhance(
    x: Tensor,
    contexts: list[Tensor],
    refine: list[Tensor],
    eps: list[float],
    scales: list[int],
    stride: int,
    grid: bool,
) -> list[Tensor]:
    dtype, (batch, height, width, channels) = x.dtype, x.shape
    x, tensors, (filters, mix, *norm) = x.float(), _floats(contexts), _floats(refine)
    size = [ceil_div(height, stride), ceil_div(width, stride)]
    maps = _maps(size, scales, len(filters), grid)
    pixels = [batch * pooled_size(size[0], scale, grid) * pooled_size(size[1], scale, grid) for scale in scales]
    pooled = [x.new_empty((count, channels)) for count in pixels]
    context_kernels.pool(batch * maps.tiles_down, pooled, x, height, width, channels, stride, scales, maps)
    reducers = tensors[:: context_kernels.CONTEXT_TENSORS]
    reduced = [
        torch.mm(rows, weight.view(maps.each, channels).T) for rows, weight in zip(pooled, reducers, strict=True)
    ]
    finished = [torch.empty_like(rows) for rows in reduced]
    context_kernels.finish_contexts(batch * len(scales), finished, reduced, tensors, eps, scales, maps)

    features, edges = (x.new_empty((batch * size[0] * size[1], len(filters))) for _ in range(2))
    edge_kernels.upsample_edges(_tiles(batch, maps), features, edges, finished, filters, scales, maps)
    mixed = torch.empty_like(edges)
    for rows, weight, out in zip(
        edges.chunk(len(scales), 1), mix.flatten(1).chunk(len(scales)), mixed.chunk(len(scales), 1), strict=True
    ):
        torch.mm(rows, weight.T, out=out)
    context_kernels.add_gates(
        ceil_div(len(mixed), context_kernels.GATE_PIXELS), features, mixed, norm, eps[-1], *mixed.shape
    )
    return [features.view(batch, *size, -1).to(dtype)]


def _maps(size: Sequence[int], scales: Sequence[int], channels: int, grid: bool) -> Maps:
    height, width = size
    return Maps(
        height, width, len(scales), channels // len(scales), grid, ceil_div(height, TILE), ceil_div(width, TILE)
    )


def _tiles(batch: int, maps: Maps) -> int:
    return batch * maps.tiles_down * maps.tiles_across


def _floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.float() for tensor in tensors]
