"""SCARF's launches, up to the columns that `projection` multiplies, and its backward pass."""

from typing import Any

from seafec.ops.cpu.plan import LayerPlan, Statistics
from seafec.ops.cpu.runtime.launch import Place
from seafec.ops.cpu.runtime.program import NOWHERE
from seafec.ops.cpu.runtime.simd import LANES, padded
from seafec.ops.cpu.runtime.sums import add_up, add_up_lanes, partial_sums
from seafec.ops.cpu.scarf import backward_kernels, feature_kernels, gate_kernels, moments, tables
from seafec.ops.cpu.scarf.shares import Shares
from seafec.ops.spec import Spec


def saved_sizes(spec: Spec, batch: int) -> dict[str, int]:
    taps = spec.geometry.taps
    width = taps * padded(spec.channels)
    return {
        "table": (taps + tables.EXTRA_ROWS) * width,
        "moments": (taps + 1) * width if _is_batched(spec) else 0,
        "gates": batch * width,
        "means": batch * (width + 2 * gate_kernels.MARGIN),
    }


def _is_batched(spec: Spec) -> bool:
    return spec.normed and spec.batched[0]


def forward(plan: LayerPlan, statistics: Statistics) -> tuple[Any, ...]:
    """Returns SCARF's arguments to `project`."""
    program, spec, grid, saved, weights = plan.program, plan.spec, plan.grid, plan.saved, plan.weights
    blocks, width = grid.pitch // LANES, spec.geometry.taps * grid.pitch
    if _is_batched(spec):
        parts, size = grid.batch * grid.bands, (spec.geometry.taps + 1) * width
        pivots, sums, patches = program.scratch(width), program.scratch(parts * size), (grid, grid.taps)
        program.launch(moments.find_pivots, grid.slabs, pivots, plan.x, *patches)
        program.launch(moments.sum_products, grid.tasks, sums, plan.x, pivots, *patches)
        add_up(program, saved["moments"], sums, parts, size)
        program.launch(moments.settle, blocks, saved["moments"], *statistics, pivots, weights["expand"], *patches)
    norm = (plan.norm(0, statistics), spec.eps[0]) if spec.normed else ([weights["shift"]], 0.0)
    filters = weights["expand"], weights["attend"]
    program.launch(tables.pack, blocks, saved["table"], *filters, *norm, spec.normed, grid.channels, grid.taps)
    sums = program.scratch(grid.batch * grid.bands * width)
    program.launch(feature_kernels.sum_features, grid.tasks, sums, plan.x, saved["table"], plan.slope, grid, grid.taps)
    program.launch(gate_kernels.gate, grid.batch, saved["gates"], saved["means"], sums, *_gate(plan))
    return plan.x, saved["table"], saved["gates"], plan.slope, weights["project"]


def _gate(plan: LayerPlan) -> tuple[Any, ...]:
    return plan.weights["eca"], plan.spec.span, plan.scarf_scale, plan.grid


def backward(plan: LayerPlan, dy: Place, dx: Place, grads: dict[str, Place]) -> None:
    """Add to `dx`, and fill `grads`. The logit's gets the gradient of the logarithm of SCARF's weight.

    It makes two passes over each group of samples, since the gate's gradient needs the whole of the first.
    """
    program, spec, grid, saved, weights = plan.program, plan.spec, plan.grid, plan.saved, plan.weights
    taps, groups = spec.geometry.taps, grid.sample_groups(program.threads)
    parts, width = Shares.parts_of(grid, groups[0], program.threads), taps * grid.pitch
    table_size, project_size = (taps + tables.EXTRA_ROWS) * width, spec.parameter_sizes()["project"]
    d_project = partial_sums(program, grads["project"], parts, project_size)
    d_tables, gate_sums = (program.scratch(parts * size, zeroed=True) for size in (table_size, grid.batch * width))
    d_features = program.scratch(len(groups[0]) * grid.pixels * (width + grid.pitch))
    d_means, eca_sums = program.scratch(grid.batch * width), program.scratch(grid.batch * (spec.span + 1) * LANES)
    layer = plan.x, saved["table"], plan.slope, grid, grid.taps
    for samples in groups:
        shares, product = Shares.of(grid, samples, parts), (dy, weights["project"], spec.outputs, spec.groups)
        outputs = d_features, d_project, d_tables, gate_sums
        program.launch(
            backward_kernels.attention_backward, shares.tasks, *outputs, *product, saved["gates"], shares, *layer
        )
        sums = gate_sums, parts, saved["means"], samples.start
        program.launch(gate_kernels.gate_backward, len(samples), d_means, eca_sums, *sums, *_gate(plan))
        for shares in Shares.apart(grid, samples, parts):
            program.launch(
                backward_kernels.features_backward, shares.tasks, dx, d_tables, d_features, d_means, shares, *layer
            )

    add_up(program, grads["project"], d_project, parts, project_size)
    program.launch(add_up_lanes, spec.span, grads["eca"], eca_sums, grid.batch, (spec.span + 1) * LANES)
    if "logit" in weights:
        program.launch(
            add_up_lanes, 1, grads["logit"], eca_sums + spec.span * LANES, grid.batch, (spec.span + 1) * LANES
        )
    _table_backward(plan, d_tables, parts, dx, grads)


def _table_backward(plan: LayerPlan, d_tables: Place, parts: int, dx: Place, grads: dict[str, Place]) -> None:
    program, spec, grid, saved, taps = plan.program, plan.spec, plan.grid, plan.saved, plan.spec.geometry.taps
    blocks, block_size = grid.pitch // LANES, (taps + tables.EXTRA_ROWS) * taps * LANES
    d_table = d_tables if parts == 1 else program.scratch(blocks * block_size)
    add_up(program, d_table, d_tables, parts, blocks * block_size)
    program.launch(add_up_lanes, 1, grads["slope"], d_table + (taps + tables.SLOPE) * taps * LANES, blocks, block_size)
    affine = program.scratch((taps + 1) * taps * grid.pitch) if _is_batched(spec) else NOWHERE
    targets = grads["expand"], grads["attend"], grads["gamma"], grads["beta" if spec.normed else "shift"], affine
    sources = d_table, saved["table"], plan.weights["expand"], saved["moments"], spec.normed, _is_batched(spec)
    program.launch(tables.unpack_gradients, blocks, *targets, *sources, grid, grid.taps)
    if _is_batched(spec):
        everything = range(grid.batch)
        for shares in Shares.apart(grid, everything, Shares.parts_of(grid, everything, program.threads)):
            program.launch(moments.add_gradient, shares.tasks, dx, plan.x, affine, shares, grid, grid.taps)
