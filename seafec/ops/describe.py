"""Hand a SCARF, MEFE or SEAFEC to the fused op, and update its norms from what comes back.

Children and tensors are read from the modules' own dicts, since attribute lookups would take longer than the kernels.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seafec.ops import layer as op
from seafec.ops import norms
from seafec.ops.dispatch import compute_dtype
from seafec.ops.spec import Spec


def run_fused(layer: nn.Module, x: Tensor, backend: str) -> Tensor:
    """The layer before its bias, in the layout of `x`."""
    spec, parameters, buffers, every_norm = describe(layer, x)
    y, statistics = op.run(backend, spec, x, parameters, buffers)
    if any(spec.batched):
        _track(spec, every_norm, statistics)
    return y


def describe(layer: Any, x: Tensor) -> tuple[Spec, list[Tensor], list[Tensor], list[Any]]:
    """The layer's spec, its parameters and buffers in the op's order, and its norms."""
    children = layer._modules
    scarf = children.get("scarf", layer if "expand" in children else None)
    mefe = children.get("mefe", layer if "context" in children else None)
    parameters, every_norm, span, normed = [], [], 0, False
    if scarf is not None:
        parts = scarf._modules
        parameters += _parameters("weight", [parts[name] for name in ("project", "expand", "attend", "eca", "act")])
        span, normed = parts["eca"].kernel_size[0], parts.get("norm") is not None
        if normed:
            every_norm.append(parts["norm"])
        else:
            parameters += _parameters("bias", [parts["expand"]])
    if mefe is not None:
        parts = mefe._modules
        contexts = [context._modules for context in parts["context"]._modules.values()]
        parameters += _parameters("weight", [parts["fuse"], parts["mix"], parts["edge"]])
        parameters += _parameters("weight", [context[name] for name in ("reduce", "spread") for context in contexts])
        every_norm += [context[name] for name in ("reduce_norm", "spread_norm") for context in contexts]
        every_norm.append(parts["norm"])
    buffers = _running(every_norm)
    if "scarf" in children:
        parameters += _parameters("logit_offset", [layer])
        buffers.append(layer._buffers["start_logit"])
    parameters += _parameters("weight", every_norm) + _parameters("bias", every_norm)

    scales, grid = ((), False) if mefe is None else (mefe.scales, mefe.pooling == "grid")
    # MEFE's last norm spans the scales, and counts once for each.
    entries = every_norm + every_norm[-1:] * (len(scales) - 1)
    structure = layer.in_channels, layer.out_channels, layer.groups, layer.geometry, span, normed, scales, grid
    eps = tuple([float(norm.eps) for norm in entries])
    batched = tuple([norm.training for norm in entries])
    shared = tuple([_group_name(norm) if type(norm) is nn.SyncBatchNorm else "" for norm in entries])
    spec = Spec(*structure, compute_dtype(x), eps, batched, shared)
    if any(batched) and x.shape[0] == 1:
        counts = spec.norm_counts(1, layer.geometry.output_size(x.shape[2]), layer.geometry.output_size(x.shape[3]))
        batched = tuple([bool(norms.has_batch_statistics(entries[i], counts[i])) for i in range(len(entries))])
        spec = Spec(*structure, spec.dtype, eps, batched, shared)
    return spec, parameters, buffers, every_norm


def _parameters(name: str, modules: list[Any]) -> list[Tensor]:
    # DataParallel and FSDP put plain attributes in the parameters' place.
    return [module._parameters[name] if name in module._parameters else getattr(module, name) for module in modules]


def _running(every_norm: list[Any]) -> list[Tensor]:
    return [norm._buffers[name] for name in ("running_mean", "running_var") for norm in every_norm]


def _group_name(norm: nn.SyncBatchNorm) -> str:
    if not (norm.training and norms.is_synchronised(norm)):
        return ""
    return (norm.process_group or dist.group.WORLD).group_name  # type: ignore[union-attr]


def _track(spec: Spec, every_norm: list[Any], statistics: Tensor) -> None:
    """Move the running statistics toward the batch's."""
    running = _running(every_norm)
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
