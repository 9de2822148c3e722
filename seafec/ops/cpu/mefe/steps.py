"""MEFE's launches, up to the features that `projection` multiplies, and its backward pass."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from seafec.ops.cpu.mefe import context_kernels, edge_kernels, norm_kernels
from seafec.ops.cpu.mefe.scales import TILE, Maps, fuse_product, mix_product, reduce_product
from seafec.ops.cpu.patches import Grid
from seafec.ops.cpu.plan import LayerPlan, Statistics
from seafec.ops.cpu.runtime.launch import Place
from seafec.ops.cpu.runtime.matmul_backward import rows_gradient, weights_gradient
from seafec.ops.cpu.runtime.program import NOWHERE
from seafec.ops.cpu.runtime.simd import LANES, ceil_div, padded
from seafec.ops.cpu.runtime.sums import add_up_filters
from seafec.ops.spec import Spec

REDUCE, SPREAD, GATE = range(3)  # the stages that end in a norm
_POOLED = "reduced", "hidden", "spread", "context"


def maps_of(spec: Spec, grid: Grid) -> Maps:
    tiles = ceil_div(grid.out_height, TILE), ceil_div(grid.out_width, TILE)
    return Maps(
        grid.batch, grid.out_height, grid.out_width, len(spec.scales), spec.each, padded(spec.each), spec.grid, *tiles
    )


def saved_sizes(spec: Spec, batch: int, height: int, width: int) -> dict[str, int]:
    cells, pitch = batch * sum(spec.cells(height, width)), padded(spec.each)
    return {
        "mixed": batch * height * width * len(spec.scales) * pitch,
        "pooled": cells * padded(spec.channels),
        **dict.fromkeys(_POOLED, cells * pitch),
        "affine": 3 * 4 * len(spec.scales) * pitch,
    }


def forward(plan: LayerPlan, statistics: Statistics) -> tuple[Any, ...]:
    """Returns MEFE's arguments to `project`."""
    launch, saved, weights, maps = plan.program.launch, plan.saved, plan.weights, maps_of(plan.spec, plan.grid)
    reduced, hidden, spread, context = (saved[name] for name in _POOLED)
    scales, stripes, batched = list(plan.spec.scales), maps.batch * maps.tiles_down, any(plan.spec.batched)

    def settle_norms(stage: int, rows: Place) -> Place:
        """Returns the stage's table."""
        for norm in _norms(plan, maps, stage):
            if norm.batched:
                _write_statistics(plan, maps, norm, rows, statistics.at(norm.first_channel))
        if batched or stage == REDUCE:
            _fold(plan, maps, range(stage, stage + 1) if batched else range(3), statistics)
        return _affine(plan, maps, stage)

    first_norms, zeros = _norms(plan, maps, REDUCE), plan.program.scratch(plan.grid.pitch, zeroed=True)
    found, centred = plan.program.scratch(plan.grid.pitch), any(norm.batched for norm in first_norms)
    reducing = [found if norm.batched else zeros for norm in first_norms], weights["reduce"]
    if centred:
        launch(context_kernels.find_pivots, 1, found, plan.x, plan.grid)
    pooling = reduced, saved["pooled"], plan.x, *reducing, scales, plan.grid, maps
    launch(context_kernels.pool_and_reduce, stripes, *pooling)
    launch(norm_kernels.rectify, stripes, hidden, reduced, settle_norms(REDUCE, reduced), scales, maps)
    if centred:
        means = statistics.mean + first_norms[0].first_channel
        launch(context_kernels.restore_means, maps.scales, means, *reducing, plan.grid, maps)
    launch(context_kernels.spread, stripes, spread, hidden, weights["spread"], False, NOWHERE, NOWHERE, scales, maps)
    launch(norm_kernels.rectify, stripes, context, spread, settle_norms(SPREAD, spread), scales, maps)
    mixing = saved["mixed"], context, weights["edge"], weights["mix"], scales, maps
    launch(edge_kernels.mix_edges, stripes * maps.tiles_across, *mixing)
    return context, saved["mixed"], settle_norms(GATE, saved["mixed"]), weights["fuse"], plan.mefe_scale, scales, maps


def backward(plan: LayerPlan, dy: Place, dx: Place, grads: dict[str, Place]) -> None:
    """Write `dx`, and fill `grads`."""
    maps = maps_of(plan.spec, plan.grid)
    _contexts_backward(plan, maps, _edges_backward(plan, maps, dy, grads), dx, grads)


def _edges_backward(plan: LayerPlan, maps: Maps, dy: Place, grads: dict[str, Place]) -> Place:
    """Returns the gradient of the upsampled contexts."""
    program, saved, weights, scales = plan.program, plan.saved, plan.weights, list(plan.spec.scales)
    pixels, width = maps.batch * plan.grid.pixels, maps.scales * maps.pitch
    tiles = maps.batch * maps.tiles_down * maps.tiles_across
    features, d_features, d_mixed, d_filtered, filtered = (program.scratch(pixels * width) for _ in range(5))
    fuse, mix = fuse_product(plan.spec.outputs, padded(plan.spec.outputs), maps), mix_product(width, maps)

    sources = plan.mefe_scale, saved["context"], saved["mixed"], _affine(plan, maps, GATE), scales, maps
    program.launch(edge_kernels.enhance, ceil_div(pixels, norm_kernels.ROWS), features, *sources)
    weights_gradient(program, grads["fuse"], dy, features, pixels, fuse)
    rows_gradient(program, d_features, dy, weights["fuse"], pixels, fuse, plan.mefe_scale)
    _norms_backward(plan, maps, GATE, saved["mixed"], d_features, d_mixed, grads)
    for index in range(maps.scales):
        at = index * maps.pitch
        rows_gradient(program, d_filtered + at, d_mixed + at, weights["mix"] + index * maps.each**2, pixels, mix)
    sums, edges = program.scratch(tiles * width * 9), (d_filtered, saved["context"], weights["edge"], scales, maps)
    program.launch(edge_kernels.edges_backward, tiles, d_features, filtered, sums, *edges)
    _add_up_filters(plan, maps, grads["edge"], sums, tiles, flip=False)
    for index in range(maps.scales):
        at = index * maps.pitch
        weights_gradient(program, grads["mix"] + index * maps.each**2, d_mixed + at, filtered + at, pixels, mix)
    return d_features


def _contexts_backward(plan: LayerPlan, maps: Maps, d_features: Place, dx: Place, grads: dict[str, Place]) -> None:
    program, saved, weights, grid = plan.program, plan.saved, plan.weights, plan.grid
    scales, stripes = list(plan.spec.scales), maps.batch * maps.tiles_down
    cells = maps.batch * sum(plan.spec.cells(maps.height, maps.width))
    d_spread, d_reduced, d_pooled = (program.scratch(cells * pitch) for pitch in (maps.pitch, maps.pitch, grid.pitch))
    sums = program.scratch(stripes * maps.scales * maps.pitch * 9)

    program.launch(edge_kernels.upsample_backward, stripes, d_spread, d_features, scales, maps)
    _norms_backward(plan, maps, SPREAD, saved["spread"], d_spread, d_spread, grads)
    spreading = d_reduced, d_spread, weights["spread"], True, saved["hidden"], sums, scales, maps
    program.launch(context_kernels.spread, stripes, *spreading)
    _add_up_filters(plan, maps, grads["spread"], sums, stripes, flip=True)
    _norms_backward(plan, maps, REDUCE, saved["reduced"], d_reduced, d_reduced, grads)
    product = reduce_product(grid.channels, maps)
    for norm, weight in zip(_norms(plan, maps, REDUCE), weights["reduce"], strict=True):
        d_rows, at = d_reduced + norm.first_row * maps.pitch, norm.first_row * grid.pitch
        d_weight = grads["reduce"] + norm.scale * maps.each * grid.channels
        weights_gradient(program, d_weight, d_rows, saved["pooled"] + at, norm.rows, product)
        rows_gradient(program, d_pooled + at, d_rows, weight, norm.rows, product)
    program.launch(context_kernels.pool_backward, grid.batch * grid.height, dx, d_pooled, scales, grid, maps)


def _add_up_filters(plan: LayerPlan, maps: Maps, out: Place, sums: Place, parts: int, flip: bool) -> None:
    for index in range(maps.scales):
        places, step = (out + index * maps.each * 9, sums + index * maps.pitch * 9), maps.scales * maps.pitch * 9
        plan.program.launch(add_up_filters, maps.pitch // LANES, *places, parts, step, maps.each, flip)


class _Norm(NamedTuple):
    scale: int  # the index of its first
    scales: int
    first_row: int
    rows: int
    first_channel: int  # among those of all the layer's norms
    batched: bool
    index: int  # type: ignore[assignment]  # among the layer's norms


def _norms(plan: LayerPlan, maps: Maps, stage: int) -> list[_Norm]:
    spec = plan.spec
    index = spec.normed + stage * maps.scales
    first, batched = sum(spec.norm_widths()[:index]), spec.batched[index:]
    if stage == GATE:
        return [_Norm(0, maps.scales, 0, maps.batch * plan.grid.pixels, first, batched[0], index)]
    bounds = pairwise(accumulate((maps.batch * cells for cells in spec.cells(maps.height, maps.width)), initial=0))
    return [
        _Norm(scale, 1, start, stop - start, first + scale * maps.each, batched[scale], index + scale)
        for scale, (start, stop) in enumerate(bounds)
    ]


def _affine(plan: LayerPlan, maps: Maps, stage: int) -> Place:
    return plan.saved["affine"] + 4 * stage * maps.scales * maps.pitch


def _write_statistics(plan: LayerPlan, maps: Maps, norm: _Norm, rows: Place, statistics: Statistics) -> None:
    pitch, tasks = norm.scales * maps.pitch, ceil_div(norm.rows, norm_kernels.ROWS)
    sums = plan.program.scratch(tasks * 2 * pitch)
    plan.program.launch(norm_kernels.sum_deviations, tasks, sums, rows + norm.first_row * pitch, norm.rows, pitch)
    plan.program.launch(norm_kernels.finish_statistics, norm.scales, *statistics, sums, norm.rows, pitch, maps)


def _fold(plan: LayerPlan, maps: Maps, stages: range, statistics: Statistics) -> None:
    places, eps = [], []
    for norm in (norm for stage in stages for norm in _norms(plan, maps, stage)):
        tensors = plan.norm(norm.index, statistics.at(norm.first_channel))
        places += [place + scale * maps.each for scale in range(norm.scales) for place in tensors]
        eps += [plan.spec.eps[norm.index]] * norm.scales
    plan.program.launch(norm_kernels.fold, 1, _affine(plan, maps, stages.start), places, eps, len(stages), maps)


def _norms_backward(
    plan: LayerPlan, maps: Maps, stage: int, inputs: Place, upstream: Place, out: Place, grads: dict[str, Place]
) -> None:
    """Take `upstream` back through a stage's activation and norms, into `out`."""
    program = plan.program
    for norm in _norms(plan, maps, stage):
        pitch, tasks = norm.scales * maps.pitch, ceil_div(norm.rows, norm_kernels.ROWS)
        at, affine = norm.first_row * pitch, _affine(plan, maps, stage) + norm.scale * maps.pitch
        given = inputs + at, upstream + at, affine, maps.scales * maps.pitch, norm.rows, pitch, stage == GATE
        sums, totals = program.scratch(tasks * 2 * pitch), program.scratch(2 * pitch)
        targets = grads["gamma"] + norm.first_channel, grads["beta"] + norm.first_channel
        program.launch(norm_kernels.sum_gradients, tasks, sums, *given)
        program.launch(norm_kernels.finish_gradients, norm.scales, *targets, totals, sums, tasks, pitch, maps)
        program.launch(norm_kernels.input_gradients, tasks, out + at, totals, norm.batched / norm.rows, *given)
