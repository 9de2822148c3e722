"""Say which backend each of a model's layers takes, and why."""

from typing import Any, NamedTuple

from torch import nn

from seafec.deploy.runtime import evaluating
from seafec.ops import dispatch


class Route(NamedTuple):
    name: str
    layer: str
    backend: str
    #: Why the layer takes the reference path, or "".
    reason: str

    def __str__(self) -> str:
        return f"{self.name or 'model'} ({self.layer}): {self.backend}{self.reason and ', since '}{self.reason}"


class Routes(list[Route]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "None of seafec's layers ran."


def explain(model: nn.Module, *inputs: Any, **named_inputs: Any) -> Routes:
    """Run `model` once in evaluation mode, and list the backend that each of our layers took. Print the result.

    A layer inside another is listed only where it took a route of its own. The model is left as it was.
    """
    seen: list[Any] = []
    dispatch.observers.append(seen)
    try:
        with evaluating(model):
            model(*inputs, **named_inputs)
    finally:
        dispatch.observers[:] = [other for other in dispatch.observers if other is not seen]
    choices, routes = dict(seen), Routes()
    for name, module in model.named_modules():
        if (choice := choices.get(module)) is None:
            continue
        outer = next((route for route in reversed(routes) if name.startswith(route.name and f"{route.name}.")), None)
        if outer is None or outer.backend != choice.backend:
            routes.append(Route(name, type(module).__name__, choice.backend, choice.reason))
    return routes
