"""The two passes of `seafec.ops.layer` on a GPU. The kernels read every weight from one packed vector."""

from functools import reduce

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from seafec.ops.gpu.buffers import ALIGNMENT, kept_buffers, round_up
from seafec.ops.gpu.layer import backward_plan, forward_plan
from seafec.ops.gpu.plan import dense, layout_of
from seafec.ops.gpu.steps import Call, precision
from seafec.ops.spec import Spec


def forward(spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    device, layout, packed = x.device, layout_of(channels_last), _flatten_dense_tensors(tensors)
    plan = forward_plan(Call(spec, x.shape, channels_last, x.dtype, packed.dtype, precision(spec.dtype), device))
    shape = plan["batch"], spec.outputs, plan["out_height"], plan["out_width"]
    y = torch.empty(shape, dtype=spec.dtype, device=device, memory_format=layout)
    statistics = packed.new_empty(2 * plan["norm_width"])
    kept = torch.empty(plan.bytes["kept"], dtype=torch.uint8, device=device)
    plan.run(device, x=dense(x, layout), packed=packed, y=y, statistics=statistics, kept=kept)
    return [y, statistics, kept, packed]


infer = forward


def backward(
    spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor], kept: list[Tensor], upstream: Tensor
) -> list[Tensor]:
    (arena, packed), device, layout = kept, x.device, layout_of(channels_last)
    call = Call(spec, x.shape, channels_last, x.dtype, packed.dtype, precision(spec.dtype), device)
    upstream_last = upstream.stride(1) == 1
    plan, upstream = backward_plan(call, upstream_last), dense(upstream, layout_of(upstream_last))
    x_grad = torch.empty(x.shape, dtype=x.dtype, device=device, memory_format=layout)
    packed_grad = packed.new_empty(plan["parameters"])
    inputs = {"x": dense(x, layout), "packed": dense(packed), "kept": dense(arena), "upstream": upstream}
    plan.run(device, **inputs, x_grad=x_grad, packed_grad=packed_grad)
    return [x_grad, packed_grad]


def empty_saved(spec: Spec, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    buffers = kept_buffers(spec, x.shape[0], *map(spec.geometry.output_size, x.shape[2:])).values()
    arena = x.new_empty(sum(round_up(size * dtype.itemsize, ALIGNMENT) for size, dtype in buffers), dtype=torch.uint8)
    return [arena, x.new_empty(sum(tensor.numel() for tensor in tensors), dtype=weights_dtype(tensors))]


def weights_dtype(tensors: list[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
