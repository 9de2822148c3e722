"""Turn a description of a fused op into `torch.library` ops, with one autograd wrapper for every backend."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seafec.ops.dispatch import PACKAGES, load

LIBRARY = torch.library.Library("seafec", "DEF")


class FusedOp:
    """`torch.ops.seafec.<name>`, called as `op(backend, *arguments)`, which returns a list of tensors.

    A backend implements it in its module `family` as `<name>(*arguments)` and
    `<name>_backward(grads, kept, *arguments)`, which returns one gradient for each tensor argument, lists
    flattened. Every tensor in and out is contiguous. Only the arguments are saved for the backward pass,
    with the last `kept` outputs, which have no gradient.

    Args:
        schema: the arguments, in torch's schema language.
        fake: returns empty outputs of the right shapes.
        reference: the differentiable outputs in plain torch, for gradients of gradients.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        family: str,
        fake: Callable[..., list[Tensor]],
        reference: Callable[..., list[Tensor]],
        kept: int = 0,
    ) -> None:
        self.name, self.family, self.reference, self.kept = name, family, reference, kept
        self.forward = self._define(name, schema, fake)
        self.backward = self._define(f"{name}_backward", f"Tensor[] grads, Tensor[] kept, {schema}", _fake_backward)
        torch.library.register_autograd(self.forward, self._backward, setup_context=self._save, lib=LIBRARY)

    def __call__(self, backend: str, *arguments: Any) -> list[Tensor]:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self.forward(backend, *arguments)
        # The dispatcher costs more than a small kernel, and inference needs nothing from it.
        return self._run(self.name, backend, *arguments)

    def _define(self, name: str, schema: str, fake: Callable[..., list[Tensor]]) -> Any:
        LIBRARY.define(f"{name}(str backend, {schema}) -> Tensor[]")
        LIBRARY.impl(name, lambda *arguments: self._run(name, *arguments), "CompositeExplicitAutograd")
        torch.library.register_fake(f"seafec::{name}", lambda _, *arguments: fake(*arguments), lib=LIBRARY)
        return getattr(torch.ops.seafec, name).default

    def _run(self, name: str, backend: str, *arguments: Any) -> list[Tensor]:
        implementation = getattr(load(f"{PACKAGES[backend]}.{self.family}"), name)
        with torch._C._DisableAutocast():
            return implementation(*_map_tensors(Tensor.contiguous, arguments))

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        kept = output[len(output) - self.kept :]
        ctx.mark_non_differentiable(*kept)
        ctx.save_for_backward(*kept, *_tensors(inputs))
        ctx.template = _map_tensors(lambda _: _PLACEHOLDER, inputs)

    def _backward(self, ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        backend, *arguments = _fill(ctx.template, saved[self.kept :])
        grads = grads[: len(grads) - self.kept]
        if torch.is_grad_enabled():
            results = partial_gradients(self.reference, arguments, grads)
        else:
            results = self.backward(backend, grads, list(saved[: self.kept]), *arguments)
        filled = _fill(ctx.template, results)
        return tuple(result if _tensors([slot]) else None for slot, result in zip(ctx.template, filled, strict=True))


def partial_gradients(
    function: Callable[..., list[Tensor]], arguments: list[Any], grads: list[Tensor]
) -> Sequence[Tensor]:
    """A backward pass that can itself be differentiated: that of `function(*arguments)` in plain float32 torch."""
    # Fresh views make these partial derivatives, even where one argument was computed from another.
    arguments = _map_tensors(lambda t: t.view_as(t) if t.requires_grad else t.detach().requires_grad_(), arguments)
    with torch._C._DisableAutocast():
        outputs = function(*_map_tensors(Tensor.float, arguments))
        return torch.autograd.grad(outputs, _tensors(arguments), grads, create_graph=True)


_PLACEHOLDER = torch.empty(0, device="meta")


def _fake_backward(grads: list[Tensor], kept: list[Tensor], *arguments: Any) -> list[Tensor]:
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
