"""MEFE's launches and tile sizes. Its norms come in three stages: after `reduce`, `spread` and `mix`."""

from typing import Any

import torch

from seafec.ops.gpu import mefe, norms, products
from seafec.ops.gpu.buffers import PITCH, round_up
from seafec.ops.gpu.plan import INTERPRETED, Buffer, Plan
from seafec.ops.gpu.steps import block_size, share_out, shared_sums, sum_branch_rows, sum_rows
from seafec.ops.spec import ceil_div

#: The values in a tile, eight for each thread. The interpreter's time goes by tiles, whatever their size.
TILE = 4096 if INTERPRETED else 1024
NORM_TILE = {"ROWS": 128, "CHANNELS": 32 if INTERPRETED else 4}
#: The rows and the most columns of a tile of a 1x1 convolution.
PRODUCT_ROWS, PRODUCT_COLUMNS = 128, 32


def forward(plan: Plan) -> Buffer:
    """Fill the kept maps, and return the upsampled features."""
    spec = plan["spec"]
    if not all(any(_of_stage(plan, spec.batched, stage)) for stage in range(3)):
        _fold_norms(plan, 0, 3 * plan["scales"], partial=None, rows=0, batched=0)
    _launch(plan, mefe.pool, _tiling(plan, False, spec.channels, 64))
    _normed(plan, 0, *_product(plan, "reduce", plan["pooled"], plan["reduced"]))
    grid, values = _tiling(plan, False, spec.each)
    values.update(source=plan["reduced"], affine=_affine(plan, 0), weights=plan["spread"], target=plan["context"])
    _normed(plan, 1, mefe.depthwise, grid, {**values, "FULL": False})
    features, edges = _features_and_edges(plan)
    maps = {"source": edges, "target": plan["filtered"], "affine": None, "partial": None}
    _launch(plan, mefe.depthwise, _tiling(plan, True, spec.each), **maps, weights=plan["edge"], FULL=True)
    _normed(plan, 2, *_product(plan, "mix", plan["filtered"], plan["mixed"]))
    return features


def backward(plan: Plan) -> None:
    """Fill `pooled_grads` and the parameters' gradients."""
    spec = plan["spec"]
    plan.values["pooled_grads"] = _map(plan, False, spec.channels, spec.dtype)
    with plan.temporaries():
        features, edges = _features_and_edges(plan)
        feature_grads, spare = _map(plan, True, spec.each, spec.dtype), _map(plan, True, spec.each, spec.dtype)
        _product_backward(plan, "fuse", plan["upstream"], feature_grads)
        _norm_backward(plan, 2, feature_grads, plan["mixed"], spare, features)
        _matrix_gradient(plan, "fuse", plan["upstream"], features)
        _matrix_gradient(plan, "mix", spare, plan["filtered"])
        _product_backward(plan, "mix", spare, features)
        _depthwise_backward(plan, "edge", features, edges, None, spare)
        _launch(plan, mefe.edges, _tiling(plan, True, spec.each), source=spare, target=feature_grads, BACKWARD=True)

        first, second = (_map(plan, False, spec.each, torch.float32) for _ in range(2))
        reduced_grads = _map(plan, False, spec.each, spec.dtype)
        _launch(plan, mefe.upsample_backward, _tiling(plan, False, spec.each, 64), upstream=feature_grads, target=first)
        _norm_backward(plan, 1, first, plan["context"], second)
        _depthwise_backward(plan, "spread", second, plan["reduced"], _affine(plan, 0), first)
        _norm_backward(plan, 0, first, plan["reduced"], reduced_grads)
        _matrix_gradient(plan, "reduce", reduced_grads, plan["pooled"])
        _product_backward(plan, "reduce", reduced_grads, plan["pooled_grads"])


def last_affine(plan: Plan) -> Buffer:
    return _affine(plan, 2)


Tiling = tuple[tuple[int, int, int], dict[str, Any]]


def _rows(plan: Plan, full: bool) -> list[int]:
    """Each scale's rows in a map."""
    size = plan["out_height"], plan["out_width"]
    return [plan["batch"] * (size[0] * size[1] if full else cells) for cells in plan["spec"].cells(*size)]


def _map(plan: Plan, full: bool, channels: int, dtype: torch.dtype) -> Buffer:
    return plan.allocate(sum(_rows(plan, full)) * round_up(channels, PITCH), dtype)


def _tiling(plan: Plan, full: bool, channels: int, per_processor: int = 8) -> Tiling:
    blocks = ceil_div(channels, 32)
    programs = share_out(plan, ceil_div(max(_rows(plan, full)), TILE // 32), blocks * plan["scales"], per_processor)
    return (programs, blocks, plan["scales"]), {"ROWS": TILE // 32, "CHANNELS": 32}


def _launch(plan: Plan, kernel: Any, tiling: Tiling, **values: Any) -> None:
    plan.launch(kernel, tiling[0], **tiling[1], **values)


def _features_and_edges(plan: Plan) -> tuple[Buffer, Buffer]:
    """These two maps are cheaper to build again than to keep."""
    features, edges = (_map(plan, True, plan["each"], plan["spec"].dtype) for _ in range(2))
    tiling = _tiling(plan, True, plan["each"])
    _launch(plan, mefe.upsample, tiling, affine=_affine(plan, 1), features=features)
    _launch(plan, mefe.edges, tiling, source=features, target=edges, BACKWARD=False)
    return features, edges


def _depthwise_backward(
    plan: Plan, name: str, upstream: Buffer, source: Buffer, affine: Buffer | None, target: Buffer
) -> None:
    full, columns = name == "edge", plan["spec"].parameter_sizes()[name]
    tiling = (programs, _, _), _ = _tiling(plan, full, plan["each"], 2)
    partial = plan.allocate(programs * columns)
    maps = {"upstream": upstream, "source": source, "target": target}
    _launch(
        plan, mefe.depthwise_backward, tiling, **maps, affine=affine, weights=plan[name], partial=partial, FULL=full
    )
    sum_rows(plan, partial, programs, columns, plan[f"{name}_grad"])


def _matrix(plan: Plan, name: str) -> dict[str, Any]:
    """The layout of a 1x1 convolution's weights, from `depth` channels to `count` for each scale."""
    each, full = plan["each"], name != "reduce"
    if name == "fuse":
        return {
            "depth": each,
            "count": plan["outputs"],
            "scale_step": each,
            "row_step": each * plan["scales"],
            "per_scale": 0,
            "FULL": full,
        }
    depth = each if full else plan["channels"]
    return {"depth": depth, "count": each, "scale_step": each * depth, "row_step": depth, "per_scale": 1, "FULL": full}


def _product(
    plan: Plan, name: str, source: Buffer, target: Buffer, backward: bool = False
) -> tuple[Any, tuple[int, int, int], dict[str, Any]]:
    values = _matrix(plan, name)
    if backward:
        values.update(depth=values["count"], count=values["depth"])
    if name != "fuse":
        values.update(logit=None, start=None)
    rows, columns = PRODUCT_ROWS, block_size(values["count"], 32, PRODUCT_COLUMNS)
    blocks = ceil_div(values["count"], columns)
    programs = share_out(plan, ceil_div(max(_rows(plan, values["FULL"])), rows), blocks * plan["scales"], 4)
    values.update(
        source=source, weights=plan[name], target=target, BACKWARD=backward, ROWS=rows, DEPTH=32, COLUMNS=columns
    )
    return products.product, (programs, blocks, plan["scales"]), values


def _product_backward(plan: Plan, name: str, upstream: Buffer, target: Buffer) -> None:
    kernel, grid, values = _product(plan, name, upstream, target, backward=True)
    plan.launch(kernel, grid, partial=None, **values)


def _matrix_gradient(plan: Plan, name: str, upstream: Buffer, source: Buffer) -> None:
    values, columns = _matrix(plan, name), plan["spec"].parameter_sizes()[name]
    blocks = ceil_div(values["depth"], 64) * ceil_div(values["count"], 64)
    programs = share_out(plan, ceil_div(max(_rows(plan, values["FULL"])), 256), blocks * plan["scales"], 4)
    with plan.temporaries():
        partial = plan.allocate(programs * columns)
        grid = programs, blocks, plan["scales"]
        plan.launch(
            products.matrix_gradient,
            grid,
            upstream=upstream,
            source=source,
            partial=partial,
            ROWS=128 // source.dtype.itemsize,
            SIDE=64,
            **values,
        )
        if name == "fuse":
            sum_branch_rows(plan, partial, programs, name)
        else:
            sum_rows(plan, partial, programs, columns, plan[f"{name}_grad"])


def _of_stage(plan: Plan, per_norm: tuple[Any, ...], stage: int) -> tuple[Any, ...]:
    return per_norm[plan["NORMED"] + stage * plan["scales"] :][: plan["scales"]]


def _batched_bits(plan: Plan, stage: int) -> int:
    return sum(flag << index for index, flag in enumerate(_of_stage(plan, plan["spec"].batched, stage)))


def _affine(plan: Plan, stage: int) -> Buffer:
    return plan["affine"].at(stage * plan["scales"] * 4 * round_up(plan["each"], PITCH))


def _norm_sums(plan: Plan) -> int:
    return plan["scales"] * 3 * round_up(plan["each"], PITCH)


def _norm_blocks(plan: Plan) -> int:
    return ceil_div(round_up(plan["each"], PITCH), NORM_TILE["CHANNELS"])


def _fold_norms(plan: Plan, first: int, count: int, **values: Any) -> None:
    plan.launch(norms.fold_norms, (_norm_blocks(plan), count), first_norm=first, **values, **NORM_TILE)


def _normed(plan: Plan, stage: int, kernel: Any, grid: tuple[int, int, int], values: dict[str, Any]) -> None:
    """Launch the kernel that feeds a stage's norms, and fold the batch's statistics if they use them."""
    batched, groups, rows = _batched_bits(plan, stage), _of_stage(plan, plan["spec"].shared, stage), grid[0]
    partial = plan.allocate(rows * _norm_sums(plan), torch.float64) if batched else None
    plan.launch(kernel, grid, partial=partial, **values)
    if partial is not None:
        if any(groups):
            partial, rows = shared_sums(plan, partial, rows, _norm_sums(plan), groups), 1
        _fold_norms(plan, stage * plan["scales"], plan["scales"], partial=partial, rows=rows, batched=batched)


def _norm_backward(
    plan: Plan, stage: int, upstream: Buffer, source: Buffer, target: Buffer, features: Buffer | None = None
) -> None:
    tiling = (rows, _, _), _ = _tiling(plan, stage == 2, plan["each"])
    values = {"upstream": upstream, "source": source, "affine": _affine(plan, stage), "FULL": stage == 2}
    partial, means = plan.allocate(rows * _norm_sums(plan), torch.float64), plan.allocate(_norm_sums(plan))
    _launch(plan, norms.norm_gradient_sums, tiling, features=features, partial=partial, **values)
    groups = _of_stage(plan, plan["spec"].shared, stage)
    shared = shared_sums(plan, partial, rows, _norm_sums(plan), groups) if any(groups) else None
    plan.launch(
        norms.fold_norm_gradients, (_norm_blocks(plan), plan["scales"]), partial=partial, shared=shared, means=means,
        first_norm=stage * plan["scales"], rows=rows, batched=_batched_bits(plan, stage), **NORM_TILE,
    )  # fmt: skip
    _launch(plan, norms.norm_backward, tiling, means=means, target=target, **values)
