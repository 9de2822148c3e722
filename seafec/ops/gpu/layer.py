"""The launches of a whole SCARF, MEFE or SEAFEC, forward and backward."""

from functools import lru_cache

from seafec.ops.gpu import blend, mefe_steps, scarf_steps
from seafec.ops.gpu.plan import PLANS, Buffer, Plan
from seafec.ops.gpu.steps import Call, as_map, block_size, logit_shares, start_plan, sum_rows
from seafec.ops.spec import ceil_div

#: The output kernel's tile: its pixels, its most output channels, and Triton's warps and pipeline stages.
PIXELS, OUTPUTS, WARPS, STAGES = 64, 128, 4, 2


@lru_cache(PLANS)
def forward_plan(call: Call) -> Plan:
    spec, plan = call.spec, _plan_with_input(call)
    if spec.span:
        scarf_steps.forward(plan)
    features = mefe_steps.forward(plan) if spec.scales else None
    outputs = block_size(spec.outputs, 32, OUTPUTS)
    grid = plan["batch"] * ceil_div(plan["out_height"] * plan["out_width"], PIXELS), ceil_div(spec.outputs, outputs)
    plan.launch(
        blend.output, grid, features=features, affine=mefe_steps.last_affine(plan) if spec.scales else None,
        y=Buffer("y", 0, spec.dtype), PIXELS=PIXELS, OUTPUTS=outputs, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return plan


@lru_cache(PLANS)
def backward_plan(call: Call, upstream_last: bool) -> Plan:
    spec, plan = call.spec, _plan_with_input(call)
    pixels, shares = plan["out_height"] * plan["out_width"], logit_shares(plan, "project") + logit_shares(plan, "fuse")
    plan.values.update(
        upstream=as_map(plan, Buffer("upstream", 0, spec.dtype), pixels, spec.outputs, upstream_last),
        parameters=sum(spec.parameter_sizes().values()),
        shares=plan.allocate(shares),
        strips=None,
        pooled_grads=None,
    )
    if spec.scales:
        mefe_steps.backward(plan)
    if spec.span:
        scarf_steps.backward(plan)
    if plan["logit"] is not None:
        sum_rows(plan, plan["shares"], shares, 1, plan["logit_grad"])
    channels = block_size(spec.channels, 16, 64)
    grid = plan["batch"] * ceil_div(plan["height"] * plan["width"], 64), ceil_div(spec.channels, channels)
    plan.launch(
        blend.input_gradient, grid, x_grad=Buffer("x_grad", 0, call.x_dtype), PIXELS=64, CHANNELS=channels, num_warps=8
    )
    return plan


def _plan_with_input(call: Call) -> Plan:
    plan = start_plan(call)
    pixels = plan["height"] * plan["width"]
    plan.values["x"] = as_map(plan, Buffer("x", 0, call.x_dtype), pixels, call.spec.channels, call.channels_last)
    return plan
