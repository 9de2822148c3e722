"""SCARF as an im2col whose columns are reweighted, a chunk at a time, and handed to torch's matrix product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.cpu import scarf_kernels as kernels
from seafec.ops.cpu.patches import ZEROS, Grid, from_blocks, gather_patches, prepare, to_blocks
from seafec.ops.cpu.simd import LANES


def scarf(
    x: Tensor, filters: Tensor, shifts: Tensor, slope: Tensor, attend: Tensor, eca: Tensor, scale: Tensor,
    project: Tensor, geometry: list[int],
) -> list[Tensor]:  # fmt: skip
    dtype, (channels, taps) = x.dtype, attend.shape
    x, grid = prepare(x, geometry)
    weights, leak = pack(filters, shifts, attend, grid), slope.item()
    sums = x.new_zeros((grid.batch, grid.bands, grid.channels // LANES, taps, LANES))
    kernels.sum_features(grid.batch * grid.bands * grid.slabs, sums, x, ZEROS, weights, leak, grid, grid.taps)
    means = from_blocks(sums.sum(1), channels).flatten(1) / grid.pixels
    gate = _gate_blocks(_half_gate(means, eca), scale, taps)

    product = _Product(project, channels, grid)
    chunks = list(grid.chunks(range(grid.batch)))
    columns = _columns(x, grid, len(chunks[0][0]) * grid.band)
    y = x.new_empty((grid.batch, grid.out_height, grid.out_width, project.shape[0]))
    rows = y.flatten(0, 2)
    for bands, pixels in chunks:
        where = grid, bands.start, pixels.start, grid.taps
        kernels.fill_columns(len(bands) * grid.slabs, columns, x, ZEROS, weights, gate, leak, *where)
        product.forward(columns[: pixels.stop - pixels.start], rows[pixels])
    return [y.to(dtype), means]


def scarf_backward(
    grads: list[Tensor], kept: list[Tensor],
    x: Tensor, filters: Tensor, shifts: Tensor, slope: Tensor, attend: Tensor, eca: Tensor, scale: Tensor,
    project: Tensor, geometry: list[int],
) -> list[Tensor]:  # fmt: skip
    """Two passes over each group of samples, since the gate's gradient needs the whole of the first."""
    dtype, (channels, taps), (means,) = x.dtype, attend.shape, kept
    x, grid = prepare(x, geometry)
    dy = grads[0].float().flatten(0, 2)
    weights, leak, half_gate = pack(filters, shifts, attend, grid), slope.item(), _half_gate(means, eca)
    gate, product = _gate_blocks(half_gate, scale, taps), _Product(project, channels, grid)

    groups = grid.sample_groups()
    chunks = [list(grid.chunks(samples)) for samples in groups]
    columns = _columns(x, grid, max(len(group[0][0]) for group in chunks) * grid.band)
    d_columns = _columns(x, grid, len(groups[0]) * grid.pixels)
    d_summed = x.new_empty((len(d_columns), grid.channels))
    gate_sums, attend_sums = x.new_zeros((2, grid.batch, grid.bands, grid.channels // LANES, taps, LANES))
    weight_sums = x.new_zeros((len(groups[0]) * grid.bands, *weights.shape))
    dx, d_half_gate = torch.empty_like(x), torch.empty_like(means)
    to_logits = 2 * taps * scale * half_gate * (1 - half_gate)
    for samples, group in zip(groups, chunks, strict=True):
        origin, these = samples.start * grid.pixels, slice(samples.start, samples.stop)
        for bands, pixels in group:
            local = slice(pixels.start - origin, pixels.stop - origin)
            product.column_gradients(dy[pixels], d_columns[local])
            outputs = columns, d_columns[local], d_summed[local], gate_sums, attend_sums
            where = grid, bands.start, pixels.start, grid.taps
            kernels.attention_backward(len(bands) * grid.slabs, *outputs, x, ZEROS, weights, gate, leak, *where)
            product.add_weight_gradient(dy[pixels], columns[: pixels.stop - pixels.start])
        d_half_gate[these] = from_blocks(gate_sums[these].sum(1), channels).flatten(1)
        d_means = _windows(d_half_gate[these] * to_logits[these], len(eca)).mul(eca.flip(0)).sum(2) / grid.pixels
        sources = d_summed, to_blocks(d_means.view(-1, channels, taps)), x, ZEROS, weights, leak
        tasks = len(samples) * grid.bands * grid.slabs
        kernels.features_backward(tasks, d_columns, weight_sums, *sources, grid, samples.start, grid.taps)
        gather_patches(dx, d_columns, grid, samples)

    d_weights = from_blocks(weight_sums.sum(0), channels).unflatten(1, (-1, taps))
    results = [
        dx[..., :channels].to(dtype),
        d_weights[:, :taps].mT,
        d_weights[:, taps + kernels.SHIFTS],
        d_weights[:, taps + kernels.ATTEND].sum().view(1),
        from_blocks(attend_sums.sum((0, 1)), channels) / taps,
        (_windows(means, len(eca)) * (d_half_gate * to_logits)[:, :, None]).sum((0, 1)),
        2 * taps * (d_half_gate * half_gate).sum().view(1),
        product.weight_gradient().to(project.dtype),
    ]
    return [result.contiguous() for result in results]


def pack(filters: Tensor, shifts: Tensor, attend: Tensor, grid: Grid) -> Tensor:
    blocks, taps = grid.channels // LANES, len(grid.taps)
    weights = filters.new_empty((blocks, (taps + kernels.EXTRA_ROWS) * taps, LANES))
    kernels.pack(blocks, weights, filters, shifts, attend, len(filters), grid.taps)
    return weights


def _columns(like: Tensor, grid: Grid, pixels: int) -> Tensor:
    return like.new_empty((pixels, len(grid.taps) * grid.channels))


def _windows(rows: Tensor, span: int) -> Tensor:
    return F.pad(rows, (span // 2, span // 2)).unfold(1, span, 1)


def _half_gate(means: Tensor, eca: Tensor) -> Tensor:
    return (_windows(means, len(eca)) @ eca).sigmoid_()


def _gate_blocks(half_gate: Tensor, scale: Tensor, taps: int) -> Tensor:
    """The gate, with the softmax's and the caller's scales folded in."""
    return to_blocks((half_gate * (2 * taps * scale.item())).view(len(half_gate), -1, taps))


class _Product:
    """The projection as matrix products. Groups and padding channels cost a copy of each chunk."""

    def __init__(self, project: Tensor, channels: int, grid: Grid) -> None:
        self.channels, self.taps = channels, len(grid.taps)
        self.groups = channels * self.taps // project.shape[1]
        self.plain = self.groups == 1 and channels == grid.channels
        self.weight = project.float()
        self.gradient: Tensor | None = None

    def forward(self, columns: Tensor, out: Tensor) -> None:
        if self.plain:
            torch.mm(columns, self.weight.T, out=out)
        else:
            self._by_group(out).copy_(self._taps_by_group(columns).flatten(2) @ self._weight_by_group().mT)

    def column_gradients(self, dy: Tensor, out: Tensor) -> None:
        if self.plain:
            torch.mm(dy, self.weight, out=out)
        else:
            grouped = self._taps_by_group(out.zero_())
            grouped.copy_((self._by_group(dy) @ self._weight_by_group()).view(grouped.shape))

    def add_weight_gradient(self, dy: Tensor, columns: Tensor) -> None:
        left, right = self._by_group(dy).mT, self._taps_by_group(columns).flatten(2)
        self.gradient = left @ right if self.gradient is None else self.gradient.baddbmm_(left, right)

    def weight_gradient(self) -> Tensor:
        assert self.gradient is not None
        return self.gradient.flatten(0, 1)

    def _weight_by_group(self) -> Tensor:
        return self.weight.unflatten(0, (self.groups, -1))

    def _by_group(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.groups, -1)).transpose(0, 1)

    def _taps_by_group(self, columns: Tensor) -> Tensor:
        """A view of shape (groups, pixels, taps, channels per group)."""
        return (
            columns.unflatten(1, (self.taps, -1))[:, :, : self.channels].unflatten(2, (self.groups, -1)).movedim(2, 0)
        )
