"""The two passes of `seafec.ops.layer`."""

from functools import lru_cache

import torch
from torch import Tensor

from seafec.ops.gpu import blend, mefe_steps, scarf_steps
from seafec.ops.gpu.plan import INTERPRETED, Buffer, Plan
from seafec.ops.gpu.steps import Call, as_map, block_size, logit_shares, start_plan, sum_rows
from seafec.ops.spec import Spec, ceil_div

#: Enough for every layer of a model at every size of multi-scale training.
PLANS = 4096
TUNE: dict = {}


def forward(spec: Spec, channels_last: bool, x: Tensor, packed: Tensor) -> list[Tensor]:
    device, layout = x.device, _layout(channels_last)
    plan = forward_plan(Call(spec, x.shape, channels_last, x.dtype, packed.dtype, precision(spec.dtype), device))
    shape = plan["batch"], spec.outputs, plan["out_height"], plan["out_width"]
    y = torch.empty(shape, dtype=spec.dtype, device=device, memory_format=layout)
    statistics = torch.empty(2 * plan["norm_width"], dtype=packed.dtype, device=device)
    kept = torch.empty(plan.bytes["kept"], dtype=torch.uint8, device=device)
    plan.run(device, x=_dense(x, layout), packed=_dense(packed), y=y, statistics=statistics, kept=kept)
    return [y, statistics, kept]


def backward(spec: Spec, channels_last: bool, x: Tensor, packed: Tensor, kept: Tensor, upstream: Tensor) -> list[Tensor]:
    device, layout, upstream_last = x.device, _layout(channels_last), upstream.stride(1) == 1
    call = Call(spec, x.shape, channels_last, x.dtype, packed.dtype, precision(spec.dtype), device)
    plan = backward_plan(call, upstream_last)
    x_grad = torch.empty(x.shape, dtype=x.dtype, device=device, memory_format=layout)
    packed_grad = torch.empty(plan["parameters"], dtype=packed.dtype, device=device)
    inputs = {"x": _dense(x, layout), "packed": _dense(packed), "upstream": _dense(upstream, _layout(upstream_last))}
    plan.run(device, **inputs, kept=_dense(kept), x_grad=x_grad, packed_grad=packed_grad)
    return [x_grad, packed_grad]


def precision(dtype: torch.dtype) -> str:
    """How tensor cores multiply. Where convolutions may not use TF32, three TF32 products stand for one in float32."""
    if INTERPRETED:
        return "ieee"
    return "tf32" if dtype != torch.float32 or _convolutions_use_tf32() else "tf32x3"


def _convolutions_use_tf32() -> bool:
    if hasattr(torch.backends.cudnn, "conv"):  # from torch 2.9, where the older flag raises once this one is set
        return torch.backends.cudnn.conv.fp32_precision == "tf32"
    return torch.backends.cudnn.allow_tf32


@lru_cache(PLANS)
def forward_plan(call: Call) -> Plan:
    spec, plan = call.spec, _plan_with_input(call)
    if spec.span:
        scarf_steps.forward(plan)
    features = mefe_steps.forward(plan) if spec.scales else None
    outputs = block_size(spec.outputs, 32, TUNE.get("outputs", 128))
    pixels = TUNE.get("pixels", 64)
    grid = plan["batch"] * ceil_div(plan["out_height"] * plan["out_width"], pixels), ceil_div(spec.outputs, outputs)
    plan.launch(
        blend.output, grid, features=features, affine=mefe_steps.last_affine(plan) if spec.scales else None,
        y=Buffer("y", 0, spec.dtype), PIXELS=pixels, OUTPUTS=outputs, num_warps=TUNE.get("warps", 4), num_stages=TUNE.get("stages", 2),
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
    plan.launch(blend.input_gradient, grid, x_grad=Buffer("x_grad", 0, call.x_dtype), PIXELS=64, CHANNELS=channels, num_warps=8)
    return plan


def _plan_with_input(call: Call) -> Plan:
    plan = start_plan(call)
    pixels = plan["height"] * plan["width"]
    plan.values["x"] = as_map(plan, Buffer("x", 0, call.x_dtype), pixels, call.spec.channels, call.channels_last)
    return plan


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _dense(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """`tensor` without gaps, at an address that wide loads can start from."""
    if tensor.is_contiguous(memory_format=layout) and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=layout)
