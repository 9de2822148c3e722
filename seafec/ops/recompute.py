"""Activation checkpointing for the plain path, which would otherwise keep dozens of inputs' worth of bytes."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recomputed(layer: nn.Module, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, which reads `layer`, keeping only `x` for the backward pass."""
    snapshot = [
        (vars(module), {"training": module.training, "_parameters": {**module._parameters}}, {**module._buffers})
        for module in layer.modules()
    ]
    return checkpoint(
        function,
        x,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), _Replay(snapshot)),
    )


class _Replay:
    """Shows the second run the modules as the first saw them, with spare buffers so that no batch counts twice.

    It is a class because a graph that is kept enters it once for each backward pass.
    """

    def __init__(self, snapshot: list[tuple[dict[str, Any], dict[str, Any], dict[str, Tensor | None]]]) -> None:
        self.snapshot = snapshot

    def __enter__(self) -> None:
        self.current = [{**attributes} for attributes, _, _ in self.snapshot]
        for attributes, state, buffers in self.snapshot:
            spares = {name: buffer if buffer is None else buffer.clone() for name, buffer in buffers.items()}
            attributes.update(state, _buffers=spares)

    def __exit__(self, *error: object) -> None:
        for (attributes, _, _), current in zip(self.snapshot, self.current, strict=True):
            attributes.update(current)
