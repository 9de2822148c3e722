"""A whole SCARF, MEFE or SEAFEC as one op. A chain of smaller ones would spend its time in Python.

A backend's module `entry` implements it as

    forward(spec, channels_last, x, tensors) -> [y, statistics, *saved]
    infer(spec, channels_last, x, tensors) -> [y, statistics, ...], where no backward pass follows
    backward(spec, channels_last, x, tensors, saved, upstream) -> [x's gradient, the parameters' in one vector]

`tensors` are the layer's parameters and then its buffers, in the order of `Spec`. `statistics` holds the norms' batch
means and then their unbiased variances, and `saved` whatever the backend's backward pass reuses.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from seafec.ops.describe import as_described, describe, track
from seafec.ops.dispatch import PACKAGES, KernelError, give_up, load
from seafec.ops.library import LIBRARY, partial_gradients
from seafec.ops.spec import Spec
from seafec.ops.torch_private import unflatten_tensors, without_autocast


def run(backend: str, layer: Any, x: Tensor) -> Tensor:
    """`layer.reference(x)`, in the memory format of `x`."""
    (spec, parameters, buffers, every_norm), last = describe(layer, x), is_channels_last(x)
    if torch.compiler.is_compiling():
        # The buffers are about to be updated in place, and the backward pass is given them too.
        copies = [buffer.clone() for buffer in buffers]
        outputs = torch.ops.seafec.layer(x, parameters, copies, backend, last, *spec.flatten())
    elif torch.is_grad_enabled():  # the dispatcher takes longer over this many tensors than a small layer takes to run
        outputs = _Eager.apply(layer, (backend, spec, last, buffers), x, *parameters)
    else:
        outputs = _call(backend, "infer", spec, last, x, parameters + buffers)
    if any(spec.batched):
        track(spec, every_norm, outputs[1])
    return outputs[0]


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()


def _entry(backend: str) -> ModuleType:
    return load(f"{PACKAGES[backend]}.entry")


def _call(backend: str, function: str, *arguments: Any) -> list[Tensor]:
    with without_autocast():
        return getattr(_entry(backend), function)(*arguments)


def _remember(ctx: Any, call: tuple[Any, ...], x: Tensor, parameters: Sequence[Tensor], outputs: list[Tensor]) -> None:
    # The buffers go in `call`, unchecked: a batch's update of them does not bear on this gradient.
    ctx.call, ctx.count = call, len(parameters)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, *parameters, *outputs[2:])


def _strided_like(grad: Tensor, parameter: Tensor) -> Tensor:
    """Channels-last changes only the strides of our weights' unit axes, but DistributedDataParallel compares those."""
    strides = parameter.stride()
    return grad if grad.stride() == strides or not parameter.is_contiguous() else grad.as_strided(grad.shape, strides)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, call: tuple[Any, ...], x: Tensor, *parameters: Tensor) -> Any:
        ctx.layer, (backend, spec, last, buffers) = layer, call
        outputs = _call(backend, "forward", spec, last, x, [*parameters, *buffers])
        _remember(ctx, call, x, parameters, outputs)
        ctx.mark_non_differentiable(outputs[1])
        return outputs[0], outputs[1]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        (backend, spec, last, buffers), (x, *tensors) = ctx.call, ctx.saved_tensors
        parameters, saved = tensors[: ctx.count], tensors[ctx.count :]
        if upstream is None:
            return (None,) * (3 + ctx.count)
        if not torch.is_grad_enabled():
            try:
                x_grad, flat = _call(backend, "backward", spec, last, x, parameters + buffers, saved, upstream)
                return None, None, x_grad, *map(_strided_like, unflatten_tensors(flat, parameters), parameters)
            except KernelError as error:
                give_up(backend, error)

        def reference(x: Tensor, *parameters: Tensor) -> list[Tensor]:
            return [as_described(ctx.layer, spec, parameters).reference(x)]

        return None, None, *partial_gradients(reference, [x, *parameters], [upstream])


# The same as `torch.library` ops, for torch.compile.


def _op(x: Tensor, parameters: list[Tensor], buffers: list[Tensor], backend: str, last: bool, *spec: Any) -> Any:
    return _call(backend, "forward", Spec.unflatten(*spec), last, x, parameters + buffers)


def _backward_op(saved: list[Tensor], upstream: Tensor, *call: Any) -> list[Tensor]:
    x, parameters, buffers, backend, last, *spec = call
    return _call(backend, "backward", Spec.unflatten(*spec), last, x, parameters + buffers, saved, upstream)


def _fake(x: Tensor, parameters: list[Tensor], buffers: list[Tensor], backend: str, last: bool, *fields: Any) -> Any:
    spec, entry, tensors = Spec.unflatten(*fields), _entry(backend), parameters + buffers
    y = _empty_map((x.shape[0], spec.outputs, *map(spec.geometry.output_size, x.shape[2:])), spec.dtype, x, last)
    statistics = x.new_empty(2 * sum(spec.norm_widths()), dtype=torch.float32)
    return [y, statistics, *entry.empty_saved(spec, x, tensors)]


def _fake_backward(saved: list[Tensor], upstream: Tensor, *call: Any) -> list[Tensor]:
    x, parameters, _, _, last, *_ = call
    size = sum(parameter.numel() for parameter in parameters)
    return [_empty_map(x.shape, x.dtype, x, last), x.new_empty(size, dtype=torch.float32)]


def _empty_map(shape: Any, dtype: torch.dtype, like: Tensor, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, parameters, buffers, backend, last, *spec = inputs
    _remember(ctx, (backend, Spec.unflatten(*spec), last, buffers), x, parameters, output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.no_gradients = [[None] * len(buffers), None, None, *([] if field == [] else None for field in spec)]


def _op_gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    (backend, spec, last, buffers), (x, *tensors) = ctx.call, ctx.saved_tensors
    parameters, saved = tensors[: ctx.count], tensors[ctx.count :]
    if grads[0] is None:
        return None, [None] * ctx.count, *ctx.no_gradients
    call = x, parameters, buffers, backend, last, *spec.flatten()
    x_grad, flat = torch.ops.seafec.layer_backward(saved, grads[0], *call)
    pieces = zip(flat.split([parameter.numel() for parameter in parameters]), parameters, strict=True)
    return x_grad, [piece.view(like.shape).clone() for piece, like in pieces], *ctx.no_gradients


_CALL = (
    "Tensor x, Tensor[] parameters, Tensor[] buffers, str backend, bool channels_last, "
    "int[] sizes, bool[] flags, int[] scales, ScalarType dtype, float[] eps"
)
LIBRARY.define(f"layer({_CALL}) -> Tensor[]")
LIBRARY.define(f"layer_backward(Tensor[] saved, Tensor upstream, {_CALL}) -> Tensor[]")
LIBRARY.impl("layer", _op, "CompositeExplicitAutograd")
LIBRARY.impl("layer_backward", _backward_op, "CompositeExplicitAutograd")
torch.library.register_fake("seafec::layer", _fake, lib=LIBRARY)
torch.library.register_fake("seafec::layer_backward", _fake_backward, lib=LIBRARY)
torch.library.register_autograd("seafec::layer", _op_gradients, setup_context=_setup_context, lib=LIBRARY)
