"""Read an unmodified SCARF, MEFE or SEAFEC into the fused op's arguments, and update its norms from what comes back.

Children and tensors are read from the modules' own dicts, since attribute lookups would take longer than the kernels.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seafec.ops import norms
from seafec.ops.dispatch import compute_dtype
from seafec.ops.spec import Spec
from seafec.ops.torch_private import foreach_add_, foreach_lerp_
from seafec.ops.unmodified import stand_in


def branches(layer: Any) -> tuple[Any, Any]:
    """The layer's SCARF and its MEFE. Either may be the layer itself, or None."""
    children = layer._modules
    return (
        children.get("scarf", layer if "expand" in children else None),
        children.get("mefe", layer if "context" in children else None),
    )


def describe(layer: Any, x: Tensor) -> tuple[Spec, list[Tensor], list[Tensor], list[Any]]:
    """The layer's spec, its parameters and buffers in the op's order, and its norms."""
    (scarf, mefe), (slots, every_norm) = branches(layer), _slots(layer)
    parameters = parameters_at(slots)
    buffers = _running(every_norm) + ([layer._buffers["start_logit"]] if "scarf" in layer._modules else [])

    span = 0 if scarf is None else scarf._modules["eca"].kernel_size[0]
    normed = scarf is not None and scarf._modules.get("norm") is not None
    scales, grid = ((), False) if mefe is None else (mefe.scales, mefe.pooling == "grid")
    # MEFE's last norm spans the scales, and counts once for each.
    entries = every_norm + every_norm[-1:] * (len(scales) - 1)
    structure = layer.in_channels, layer.out_channels, layer.groups, layer.geometry, span, normed, scales, grid
    eps = tuple([float(norm.eps) for norm in entries])
    batched = tuple([norm.training for norm in entries])
    spec = Spec(*structure, compute_dtype(x), eps, batched)
    if any(batched) and x.shape[0] == 1:
        counts = spec.norm_counts(1, layer.geometry.output_size(x.shape[2]), layer.geometry.output_size(x.shape[3]))
        batched = tuple([bool(norms.has_batch_statistics(entries[i], counts[i])) for i in range(len(entries))])
        spec = Spec(*structure, spec.dtype, eps, batched)
    return spec, parameters, buffers, every_norm


def parameters_at(slots: list[tuple[Any, str]]) -> list[Tensor]:
    """Each module's parameter of that name. DataParallel and FSDP put plain attributes in the parameters' place."""
    return [part._parameters[name] if name in part._parameters else getattr(part, name) for part, name in slots]


def as_described(layer: Any, spec: Spec, parameters: Sequence[Tensor]) -> Any:
    """A stand-in for `layer` as `describe` found it, whatever has become of its parameters and modes since."""
    twin = stand_in(layer)
    slots, every_norm = _slots(twin)
    for (part, name), parameter in zip(slots, parameters, strict=True):
        vars(part)[name] = parameter
    for norm, batched in zip(every_norm, spec.batched, strict=False):
        norm.training = batched
        # Copies, in the parameters' dtype, which a later batch does not move.
        norm.running_mean, norm.running_var = (t.to(norm.weight.dtype, copy=True) for t in _running([norm]))
    return twin


def track(spec: Spec, every_norm: list[Any], statistics: Tensor) -> None:
    """Move the running statistics toward the batch's."""
    running = _running(every_norm)
    batch = statistics.split_with_sizes([tensor.shape[0] for tensor in running])
    momentum = every_norm[0].momentum
    alike = all(norm.momentum == momentum for norm in every_norm) and all(t.dtype == statistics.dtype for t in running)
    if alike and momentum is not None and all(spec.batched):
        foreach_add_([norm._buffers["num_batches_tracked"] for norm in every_norm], 1)
        foreach_lerp_(running, batch, momentum)
        return
    for index, norm in enumerate(every_norm):
        if spec.batched[index]:
            norms.update(norm, batch[index], batch[len(every_norm) + index])


def _slots(layer: Any) -> tuple[list[tuple[Any, str]], list[Any]]:
    """Each of the op's parameters as a module and a name, and the norms."""
    (scarf, mefe), slots, every_norm = branches(layer), [], []
    if scarf is not None:
        parts = scarf._modules
        slots += [(parts[name], "weight") for name in ("project", "expand", "attend", "eca", "act")]
        if parts.get("norm") is None:
            slots.append((parts["expand"], "bias"))
        else:
            every_norm.append(parts["norm"])
    if mefe is not None:
        parts = mefe._modules
        contexts = [context._modules for context in parts["context"]._modules.values()]
        slots += [(parts[name], "weight") for name in ("fuse", "mix", "edge")]
        slots += [(context[name], "weight") for name in ("reduce", "spread") for context in contexts]
        every_norm += [context[name] for name in ("reduce_norm", "spread_norm") for context in contexts]
        every_norm.append(parts["norm"])
    if "scarf" in layer._modules:
        slots.append((layer, "logit_offset"))
    return slots + [(norm, name) for name in ("weight", "bias") for norm in every_norm], every_norm


def _running(every_norm: list[Any]) -> list[Tensor]:
    return [norm._buffers[name] for name in ("running_mean", "running_var") for norm in every_norm]
