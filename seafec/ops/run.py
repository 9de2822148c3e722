"""Run a SCARF, MEFE or SEAFEC by the fastest route that computes its equation."""

from typing import Any

import torch
from torch import Tensor, nn

from seafec.ops import exported, lean
from seafec.ops import layer as fused_op
from seafec.ops.describe import branches
from seafec.ops.dispatch import KernelError, choose, give_up
from seafec.ops.torch_private import is_traced


def run(layer: Any, x: Tensor) -> Tensor:
    """`layer.reference(x)`, in the memory format of `x`."""
    backend, _, as_written = choose(layer, x)
    if backend != "reference":
        try:
            return fused_op.run(backend, layer, x)
        except KernelError as error:
            give_up(backend, error)
    scarf, mefe = branches(layer)
    if as_written:
        _refuse_rewritten_convs(layer, scarf, mefe)
    if is_traced(x):
        return exported.record(layer, x)
    if as_written or (layer is not scarf and layer is not mefe):  # each branch of a SEAFEC sees to itself
        y = layer.reference(x)
    else:
        y = lean.scarf(layer, x) if layer is scarf else lean.recomputed(layer, x)
    return y.contiguous(memory_format=torch.channels_last if fused_op.is_channels_last(x) else torch.contiguous_format)


def _refuse_rewritten_convs(layer: Any, scarf: Any, mefe: Any) -> None:
    """Hosts rewrite every conv that they find, to change a backbone's output stride."""
    _, stride, _, dilation = layer.geometry
    for branch, name, built in (scarf, "expand", (stride, dilation)), (scarf, "attend", (1, 1)), (mefe, "edge", (1, 1)):
        conv = None if branch is None else branch._modules.get(name)
        if isinstance(conv, nn.Conv2d) and (conv.stride, conv.dilation) != ((built[0],) * 2, (built[1],) * 2):
            raise RuntimeError(
                f"the stride or dilation of a conv inside {type(layer).__name__} was changed after it was built. "
                "Set the model's output stride first, and patch it afterwards."
            )
