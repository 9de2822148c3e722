"""Run a SCARF, MEFE or SEAFEC as the one op of `seafec.ops.whole`.

Children and tensors are read from the modules' own dicts, since attribute lookups would take longer than the kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from seafec.layers import norms
from seafec.ops import whole
from seafec.ops.dispatch import backend, compute_dtype
from seafec.ops.whole import Spec


def run_whole(layer: nn.Module, x: Tensor) -> Tensor:
    """The layer before its bias, in the layout of `x`."""
    spec, parameters, buffers, every_norm = _describe(layer, x)
    if torch.is_grad_enabled():
        y, statistics = _Layer.apply(spec, [layer, buffers], x, *parameters)
    else:
        y, statistics, _ = whole.forward(spec, x, _pack(parameters + buffers))
    if any(spec.batched):
        _track(spec, every_norm, statistics)
    return y


def _describe(layer: Any, x: Tensor) -> tuple[Spec, list[Tensor], list[Tensor], list[Any]]:
    """The layer's spec, its parameters and buffers in the order that they are packed, and its norms."""
    children = layer._modules
    scarf = children.get("scarf", layer if "expand" in children else None)
    mefe = children.get("mefe", layer if "context" in children else None)
    parameters, every_norm, span, normed = [], [], 0, False
    if scarf is not None:
        parts = scarf._modules
        parameters += [parts[name]._parameters["weight"] for name in ("project", "expand", "attend", "eca", "act")]
        span, normed = parts["eca"].kernel_size[0], "norm" in parts
        if normed:
            every_norm.append(parts["norm"])
        else:
            parameters.append(parts["expand"]._parameters["bias"])
    if mefe is not None:
        parts = mefe._modules
        contexts = [context._modules for context in parts["context"]._modules.values()]
        parameters += [parts[name]._parameters["weight"] for name in ("fuse", "mix", "edge")]
        parameters += [context[name]._parameters["weight"] for name in ("reduce", "spread") for context in contexts]
        every_norm += [context[name] for name in ("reduce_norm", "spread_norm") for context in contexts]
        every_norm.append(parts["norm"])
    buffers = [norm._buffers[name] for name in ("running_mean", "running_var") for norm in every_norm]
    if "scarf" in children:
        parameters.append(layer._parameters["logit_offset"])
        buffers.append(layer._buffers["start_logit"])
    parameters += [norm._parameters[name] for name in ("weight", "bias") for norm in every_norm]

    scales, grid = ((), False) if mefe is None else (mefe.scales, mefe.pooling == "grid")
    # MEFE's last norm spans the scales, and counts once for each.
    entries = every_norm + every_norm[-1:] * (len(scales) - 1)
    structure = layer.in_channels, layer.out_channels, layer.groups, layer.geometry, span, normed, scales, grid
    eps = tuple([norm.eps for norm in entries])
    batched = tuple([norm.training for norm in entries])
    shared = tuple([_group_name(norm) if type(norm) is nn.SyncBatchNorm else "" for norm in entries])
    spec = Spec(*structure, compute_dtype(x), eps, batched, shared)
    if any(batched) and x.shape[0] == 1:
        height, width = layer.geometry.output_size(x.shape[2]), layer.geometry.output_size(x.shape[3])
        counts = [height * width] * normed + spec.cells(height, width) * 2 + [height * width] * len(scales)
        batched = tuple([bool(norms.has_batch_statistics(entries[i], counts[i])) for i in range(len(entries))])
        spec = Spec(*structure, spec.dtype, eps, batched, shared)
    return spec, parameters, buffers, every_norm


def _group_name(norm: nn.SyncBatchNorm) -> str:
    if not (norm.training and norms.is_synchronised(norm)):
        return ""
    return (norm.process_group or dist.group.WORLD).group_name  # type: ignore[union-attr]


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.cat([tensor.flatten() for tensor in tensors])
    with torch._C._DisableAutocast():
        return _flatten_dense_tensors(tensors)


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    if torch.compiler.is_compiling():
        pieces = packed.split([tensor.numel() for tensor in like])
        return [pieces[index].view(tensor.shape).clone() for index, tensor in enumerate(like)]
    return _unflatten_dense_tensors(packed, like)


def _track(spec: Spec, every_norm: list[Any], statistics: Tensor) -> None:
    """Move the running statistics toward the batch's."""
    running = [norm._buffers[name] for name in ("running_mean", "running_var") for norm in every_norm]
    batch = statistics.split_with_sizes([tensor.shape[0] for tensor in running])
    momentum = every_norm[0].momentum
    alike = all(norm.momentum == momentum for norm in every_norm) and all(t.dtype == statistics.dtype for t in running)
    if alike and momentum is not None and all(spec.batched):
        torch._foreach_add_([norm._buffers["num_batches_tracked"] for norm in every_norm], 1)
        torch._foreach_lerp_(running, batch, momentum)
        return
    for index, norm in enumerate(every_norm):
        if spec.batched[index]:
            norms.update(norm, batch[index], batch[len(every_norm) + index])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, owner: list[Any], x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        layer, buffers = owner
        packed = _pack([*parameters, *buffers])
        y, statistics, kept = whole.forward(spec, x, packed)
        ctx.spec, ctx.layer = spec, layer
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, packed, kept, *parameters)
        return y, statistics

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        x, packed, kept, *parameters = ctx.saved_tensors
        if upstream is None:
            return (None,) * (3 + len(parameters))
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return None, None, *_differentiable_backward(ctx.layer, ctx.spec, x, packed, parameters, upstream)
        x_grad, packed_grad = whole.backward(ctx.spec, x, packed, kept, upstream)
        return None, None, x_grad, *_unpack(packed_grad, parameters)


def _differentiable_backward(
    layer: nn.Module, spec: Spec, x: Tensor, packed: Tensor, parameters: list[Tensor], upstream: Tensor
) -> Sequence[Tensor]:
    """Gradients of gradients need the plain path, run on the tensors that the forward pass saw."""
    present, own_parameters, own_buffers, _ = _describe(layer, x)
    if present.batched != spec.batched:
        raise RuntimeError("create_graph=True needs the layer in the mode, train or eval, of its forward pass")
    # Fresh views make these partial derivatives, even where one input was computed from another.
    inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (x, *parameters)]
    buffers = _unpack(packed.clone(), own_parameters + own_buffers)[len(parameters) :]
    given = dict(zip(map(id, own_parameters + own_buffers), [*inputs[1:], *buffers], strict=True))
    tensors = {
        name: given[id(tensor)].float().clone() if id(tensor) in given else tensor.detach().clone()
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers())
    }
    with backend("reference"), torch._C._DisableAutocast():
        y = torch.func.functional_call(layer, tensors, inputs[0].float())
        return torch.autograd.grad(y, inputs, upstream.float(), create_graph=True)
