"""Turn a description of one of MSEA-Net's CPU kernels into `torch.library` ops with an autograd wrapper."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seafec.ops.dispatch import KernelError, give_up, load
from seafec.ops.torch_private import without_autocast

LIBRARY = torch.library.Library("seafec", "DEF")


class FusedOp:
    """`torch.ops.seafec.<name>`, called as `op(*arguments)`, which returns a list of tensors.

    `seafec.ops.cpu.msea` implements it as `<name>(*arguments)` and
    `<name>_backward(grads, saved, *arguments)`, which returns one gradient for each tensor argument, lists
    flattened. Every tensor in and out is contiguous. Only the arguments are saved for the backward pass,
    with the last `saved` outputs, which have no gradient.

    Args:
        schema: the arguments, in torch's schema language.
        fake: returns empty outputs of the right shapes.
        reference: the differentiable outputs in torch, for gradients of gradients.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        fake: Callable[..., list[Tensor]],
        reference: Callable[..., list[Tensor]],
        saved: int = 0,
    ) -> None:
        self.name, self.reference, self.saved = name, reference, saved
        self.forward = self._define(name, schema, fake)
        self.backward = self._define(f"{name}_backward", f"Tensor[] grads, Tensor[] saved, {schema}", _fake_backward)
        torch.library.register_autograd(self.forward, self._backward, setup_context=self._save, lib=LIBRARY)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self.forward(*arguments)
        # The dispatcher costs more than a small kernel, and inference needs nothing from it.
        return self._run(self.name, *arguments)

    def _define(self, name: str, schema: str, fake: Callable[..., list[Tensor]]) -> Any:
        LIBRARY.define(f"{name}({schema}) -> Tensor[]")
        LIBRARY.impl(name, lambda *arguments: self._run(name, *arguments), "CompositeExplicitAutograd")
        torch.library.register_fake(f"seafec::{name}", fake, lib=LIBRARY)
        return getattr(torch.ops.seafec, name).default

    def _run(self, name: str, *arguments: Any) -> list[Tensor]:
        implementation = getattr(load("seafec.ops.cpu.msea"), name)
        with without_autocast():
            return implementation(*_map_tensors(Tensor.contiguous, arguments))

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        saved = output[len(output) - self.saved :]
        ctx.mark_non_differentiable(*saved)
        ctx.save_for_backward(*saved, *_tensors(inputs))
        ctx.template = _map_tensors(lambda _: _PLACEHOLDER, inputs)

    def _backward(self, ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        saved, results = ctx.saved_tensors, None
        arguments, grads = _fill(ctx.template, saved[self.saved :]), grads[: len(grads) - self.saved]
        if not torch.is_grad_enabled():
            try:
                results = self.backward(grads, list(saved[: self.saved]), *arguments)
            except KernelError as error:
                give_up("numba", error)
        filled = _fill(ctx.template, results or partial_gradients(self.reference, arguments, grads))
        return tuple(result if _tensors([slot]) else None for slot, result in zip(ctx.template, filled, strict=True))


def partial_gradients(
    function: Callable[..., list[Tensor]], arguments: list[Any], grads: list[Tensor]
) -> Sequence[Tensor]:
    """The backward pass of `function(*arguments)` by autograd, in float32. It can itself be differentiated."""
    again = torch.is_grad_enabled()
    # New views make these partial derivatives, even where one argument was computed from another.
    with torch.enable_grad(), without_autocast():
        arguments = _map_tensors(lambda t: t.view_as(t) if t.requires_grad else t.detach().requires_grad_(), arguments)
        outputs = function(*_map_tensors(Tensor.float, arguments))
        return torch.autograd.grad(outputs, _tensors(arguments), grads, create_graph=again)


_PLACEHOLDER = torch.empty(0, device="meta")


def _fake_backward(grads: list[Tensor], saved: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in _tensors(arguments)]


def _map_tensors(function: Callable[[Tensor], Any], values: Sequence[Any]) -> list[Any]:
    return [
        function(value)
        if isinstance(value, Tensor)
        else _map_tensors(function, value)
        if type(value) is list
        else value
        for value in values
    ]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    _map_tensors(found.append, values)
    return found


def _fill(template: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return _map_tensors(lambda _: next(remaining), template)
