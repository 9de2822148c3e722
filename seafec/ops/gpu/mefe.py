"""MEFE's launches. Each serves all scales, and cuBLAS does the three 1x1 convolutions.

The maps in order: pooled, reduced, context (after the 3x3), edges, filtered (after theirs), mixed and enhanced.
"""

from typing import Any

import torch
from torch import Tensor

from seafec.ops.gpu import mefe_kernels as kernels
from seafec.ops.gpu import norms
from seafec.ops.gpu.launch import Pass
from seafec.ops.spec import ceil_div

#: The most threads of a kernel, and the fewest rows for each. One that writes sums takes fewer, to write less.
THREADS, RUN = 2**20, 4
SUMMING_THREADS, SUMMING_RUN = 2**16, 8
REDUCED, CONTEXT, MIXED = range(3)


def forward(step: Pass) -> None:
    """All that comes before the enhanced features."""
    pooled, (spread, edge) = {"rows": step.most_cells, "POOLED": True}, step.map_filters
    streams = min(step.most_cells, ceil_div(THREADS, step.channels))
    step.launch(kernels.pool, streams * step.channels, len(step.SCALES), streams=streams)
    # One product gives every scale's channels for every cell. The waste is small, and it saves launches.
    torch.mm(step.pooled, step.reduce_matrix.T, out=step.reduced)
    _fold(step, REDUCED, step.reduced, **pooled)
    _launch(step, kernels.depthwise, REDUCED, source=step.reduced, target=step.context, weight=spread, **pooled)
    _fold(step, CONTEXT, step.context, **pooled)

    edges = torch.empty_like(step.mixed)
    _launch(step, kernels.find_edges, CONTEXT, target=edges)
    _launch(step, kernels.depthwise, CONTEXT, source=edges, target=step.filtered, weight=edge, POOLED=False)
    torch.mm(step.filtered, step.mix_matrix.T, out=step.mixed)
    _fold(step, MIXED, step.mixed, POOLED=False)


def fill(step: Pass, enhanced: Tensor, rows: slice) -> None:
    where = {"source": step.mixed[rows], "first_row": rows.start, "rows": len(enhanced), "depth": enhanced.stride(0)}
    _launch(step, kernels.enhance, MIXED, target=enhanced, upstream=None, context_norm=step.map_norms[CONTEXT], **where)


def backward(step: Pass, upstream: Tensor) -> None:
    """Leaves the gradients of the weights to `weights.collect`, and that of `x` to `input_gradient`."""
    grads, scratch, partial = upstream @ step.matrix[:, : step.pitch], torch.empty_like(step.mixed), _partial(step, 3)
    (spread, edge), context_norm = step.map_filters, step.map_norms[CONTEXT]
    maps: dict[str, Any] = {"upstream": grads, "source": step.mixed, "target": scratch}
    _launch(step, kernels.enhance, MIXED, partial, context_norm=context_norm, first_row=0, depth=step.pitch, **maps)
    step.fuse_sums, step.mixed_sums = upstream.T @ scratch, partial.sum(0)
    _launch(step, kernels.norm_gradient, MIXED, sums=step.mixed_sums, POOLED=False, **maps)
    step.mix_sums, partial = scratch.T @ step.filtered, _partial(step, 11)
    _launch(
        step, kernels.edge_gradients, CONTEXT, partial, upstream=scratch @ step.mix_matrix, target=grads, weight=edge
    )

    after, before = torch.empty_like(step.context), torch.empty_like(step.context)  # gradients either side of a norm
    step.launch(
        kernels.upsample_gradient, len(partial) * step.share // 4, len(step.SCALES), upstream=grads, target=after,
        partial=partial, streams=len(partial), norm=context_norm,
    )  # fmt: skip
    pooled: dict[str, Any] = {"upstream": after, "target": before, "rows": len(before), "POOLED": True}
    step.context_sums, partial = partial.sum(0), _partial(step, 11, step.most_cells)
    _launch(step, kernels.norm_gradient, CONTEXT, source=step.context, sums=step.context_sums, **pooled)
    maps = {"upstream": before, "source": step.reduced, "target": after}
    _launch(step, kernels.spread_gradients, REDUCED, partial, step.most_cells, weight=spread, **maps)
    step.reduced_sums = partial.sum(0)
    _launch(step, kernels.norm_gradient, REDUCED, source=step.reduced, sums=step.reduced_sums, **pooled)
    step.reduce_sums, step.pooled_grads = before.T @ step.pooled, step.new(len(before), step.padded, dtype=step.dtype)
    torch.mm(before, step.reduce_matrix, out=step.pooled_grads[:, : step.channels])


def _launch(step: Pass, kernel: Any, norm: int, partial: Tensor | None = None, rows: int = 0, **values: Any) -> None:
    rows, quads = rows or len(step.mixed), step.pitch // 4
    streams = min(ceil_div(rows, RUN), ceil_div(THREADS, quads)) if partial is None else len(partial)
    step.launch(
        kernel, streams * quads, partial=partial, rows=rows, streams=streams, norm=step.map_norms[norm], **values
    )


def _partial(step: Pass, sums: int, rows: int = 0) -> Tensor:
    streams = min(ceil_div(rows or len(step.mixed), SUMMING_RUN), ceil_div(SUMMING_THREADS, step.pitch // 4))
    return step.new(streams, sums, step.pitch)


def _fold(step: Pass, norm: int, source: Tensor, rows: int = 0, **values: Any) -> None:
    count = len(step.SCALES)
    first, moments = len(step.batched) - (3 - norm) * count, None
    if any(step.batched[first : first + count]):
        moments = _partial(step, 3, rows)
        _launch(step, kernels.map_moments, norm, moments, rows, source=source, **values)
    norms.fold(step, step.map_norms[norm], moments, first, count, step.each)
