"""SCARF on the CPU, up to the columns that `projection` multiplies, and its backward pass."""

from typing import Any

import torch
from torch import Tensor

from seafec.ops.cpu import gate_kernels, scarf_kernels
from seafec.ops.cpu.layout import scratch
from seafec.ops.cpu.moments import add_moments_gradient, patch_moments
from seafec.ops.cpu.patches import Grid, add_patches, from_blocks
from seafec.ops.cpu.simd import LANES
from seafec.ops.spec import Spec

Named = dict[str, Any]


def forward(spec: Spec, grid: Grid, x: Tensor, weights: Named, norms: Tensor, scale: float) -> Named:
    """What the projection and the backward pass need. A batch's statistics go into `norms`."""
    taps, blocks = spec.geometry.taps, grid.pitch // LANES
    moments = None
    if spec.normed and spec.batched[0]:
        moments, filters = patch_moments(x, grid), weights["expand"].view(-1, taps, taps)
        filtered = _filtered_moments(filters, moments)
        norms[2, : grid.channels * taps] = filtered[:, :, taps].flatten()
        norms[3, : grid.channels * taps] = (filtered[:, :, :taps] * filters).sum(2).flatten().clamp_min(0)
    table = scratch(blocks, (taps + scarf_kernels.EXTRA_ROWS) * taps, LANES)
    shifts, norm = (
        weights.get("shift", norms),
        (norms, norms.shape[1], spec.eps[0] if spec.normed else 0.0, spec.normed),
    )
    scarf_kernels.pack(blocks, table, weights["expand"], weights["attend"], shifts, *norm, grid.channels, grid.taps)
    sums = scratch(grid.batch * grid.bands, blocks, taps, LANES)
    scarf_kernels.sum_features(grid.tasks(grid.batch), sums, x, table, weights["slope"], grid, grid.taps)
    gates, means = (
        scratch(grid.batch, taps * grid.pitch),
        scratch(grid.batch, taps * grid.pitch + 2 * gate_kernels.MARGIN),
    )
    # The gate carries its own factor of 2, the softmax's factor of `taps`, and the blend's.
    gate_kernels.gate(grid.batch, gates, means, sums, weights["eca"], spec.span, 2 * taps * scale, grid)
    return {"table": table, "gates": gates, "means": means} | ({} if moments is None else {"moments": moments})


def kept_shapes(spec: Spec, batch: int, pitch: int) -> dict[str, tuple[int, ...]]:
    taps = spec.geometry.taps
    shapes = {
        "table": (pitch // LANES, (taps + scarf_kernels.EXTRA_ROWS) * taps, LANES),
        "gates": (batch, taps * pitch),
        "means": (batch, taps * pitch + 2 * gate_kernels.MARGIN),
    }
    return shapes | ({"moments": (spec.channels, taps + 1, taps)} if spec.normed and spec.batched[0] else {})


def backward(
    spec: Spec, grid: Grid, x: Tensor, weights: Named, kept: Named, scale: float, dy: Tensor, dx: Tensor, grads: Named
) -> Tensor:
    """Add to `dx`, fill `grads`, and return the gradient of `scale`.

    It makes two passes over each group of samples, since the gate's gradient needs the whole of the first.
    """
    taps, table, slope, groups = spec.geometry.taps, kept["table"], weights["slope"], grid.sample_groups()
    product = _Product(weights["project"].flatten(1), grads["project"], grid, spec.groups)
    chunks = [list(grid.chunks(samples)) for samples in groups]
    columns = scratch(max(len(group[0][0]) for group in chunks) * grid.band, taps * grid.pitch)
    d_columns, d_summed = (scratch(len(groups[0]) * grid.pixels, width * grid.pitch) for width in (taps, 1))
    gate_sums, attend_sums = x.new_zeros((2, grid.batch * grid.bands, grid.pitch // LANES, taps, LANES))
    weight_sums = x.new_zeros((len(groups[0]) * grid.bands, *table.shape))
    d_means, eca_sums = torch.empty_like(kept["gates"]), scratch(grid.batch, spec.span + 1, LANES)
    for samples, group in zip(groups, chunks, strict=True):
        for bands, pixels in group:
            local = slice(pixels.start - samples.start * grid.pixels, pixels.stop - samples.start * grid.pixels)
            upstream, d_chunk = dy[pixels], d_columns[local]
            product.write_column_gradients(upstream, d_chunk)
            outputs, where = (
                (columns, d_chunk, d_summed[local], gate_sums, attend_sums),
                (grid, bands.start, pixels.start),
            )
            scarf_kernels.attention_backward(
                len(bands) * grid.slabs, *outputs, x, table, kept["gates"], slope, *where, grid.taps
            )
            product.add_weight_gradient(upstream, columns[: pixels.stop - pixels.start])
        gate = kept["means"], weights["eca"], spec.span, 2 * taps * scale
        gate_kernels.gate_backward(len(samples), d_means, eca_sums, gate_sums, *gate, grid, samples.start)
        sources = d_summed, d_means, x, table, slope, grid, samples.start, grid.taps
        scarf_kernels.features_backward(grid.tasks(len(samples)), d_columns, weight_sums, *sources)
        add_patches(len(samples) * grid.height, dx, d_columns, grid, samples.start)

    d_table, d_gate = from_blocks(weight_sums.sum(0), grid.channels).unflatten(1, (-1, taps)), eca_sums.sum((0, 2))
    d_filters, d_shifts = d_table[:, :taps].mT, d_table[:, taps + scarf_kernels.SHIFTS]
    grads["slope"].copy_(d_table[:, taps + scarf_kernels.ATTEND].sum())
    grads["attend"].view(-1, taps).copy_(from_blocks(attend_sums.sum(0), grid.channels) / taps)
    grads["eca"].copy_(d_gate[:-1])
    if spec.normed:
        d_moments = _unfold_norm(spec, weights["expand"].view(-1, taps, taps), kept, d_filters, d_shifts, grads)
        if d_moments:
            add_moments_gradient(dx, d_columns, x, grid, kept["moments"][:, taps], *d_moments)
    else:
        grads["expand"].view(-1, taps, taps).copy_(d_filters)
        grads["shift"].view(-1, taps).copy_(d_shifts)
    return 2 * taps * d_gate[-1]


def _filtered_moments(filters: Tensor, moments: Tensor) -> Tensor:
    """Each filter times the covariance, then times the mean. Not a matrix product, which torch may be told to round."""
    return (filters[:, :, None] * moments[:, None]).sum(3)


def _unfold_norm(
    spec: Spec, filters: Tensor, kept: Named, d_folded: Tensor, d_shifts: Tensor, grads: Named
) -> tuple[Tensor, ...]:
    """Share the folded weights' gradients out. With batch statistics, return those of the patch mean and covariance."""
    taps, width = spec.geometry.taps, d_shifts.numel()
    weight, _, mean, variance = kept["norms"][:, :width].view(4, -1, taps)
    inverse = (variance + spec.eps[0]).rsqrt()
    gain, d_gain = weight * inverse, (d_folded * filters).sum(2) - d_shifts * mean
    grads["gamma"][:width].view(-1, taps).copy_(d_gain * inverse)
    grads["beta"][:width].view(-1, taps).copy_(d_shifts)
    d_filters = grads["expand"].view(-1, taps, taps).copy_(d_folded * gain[:, :, None])
    if not spec.batched[0]:
        return ()
    d_mean, d_variance = (-d_shifts * gain)[:, :, None], (-0.5 * d_gain * gain * inverse * inverse)[:, :, None]
    moments = kept["moments"]
    d_filters += d_mean * moments[:, taps:] + 2 * d_variance * _filtered_moments(filters, moments)[:, :, :taps]
    return (d_mean * filters).sum(1), ((d_variance * filters)[:, :, :, None] * filters[:, :, None]).sum(1)


class _Product:
    """The projection's backward pass as matrix products. Groups and padding channels cost a copy of each chunk."""

    def __init__(self, weight: Tensor, gradient: Tensor, grid: Grid, groups: int) -> None:
        self.weight = weight.unflatten(0, (groups, -1))
        self.gradient, self.started = gradient.view(self.weight.shape), False
        self.grid, self.groups = grid, groups
        self.plain = groups == 1 and grid.channels == grid.pitch

    def write_column_gradients(self, dy: Tensor, out: Tensor) -> None:
        if self.plain:
            torch.mm(dy, self.weight[0], out=out)
        else:
            grouped = self._taps_by_group(out.zero_())
            grouped.copy_((self._by_group(dy) @ self.weight).view(grouped.shape))

    def add_weight_gradient(self, dy: Tensor, columns: Tensor) -> None:
        if self.plain:
            self.gradient[0].addmm_(dy.T, columns, beta=self.started)
        else:
            self.gradient.baddbmm_(self._by_group(dy).mT, self._taps_by_group(columns).flatten(2), beta=self.started)
        self.started = True

    def _by_group(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.groups, -1)).transpose(0, 1)

    def _taps_by_group(self, columns: Tensor) -> Tensor:
        """A view of shape (groups, pixels, taps, channels of a group)."""
        taps = columns.unflatten(1, (-1, self.grid.pitch))[:, :, : self.grid.channels]
        return taps.unflatten(2, (self.groups, -1)).movedim(2, 0)
