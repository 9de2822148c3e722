"""Checks for taking over a trained `Conv2d`, and against loading weights of another structure."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

#: Subclasses of `Conv2d` that override its forward pass and still compute the same, by full class name.
PLAIN_CONVS = {"mmcv.cnn.bricks.wrappers.Conv2d"}


def conv_arguments(conv: nn.Module) -> dict[str, Any]:
    """The arguments that give a layer the shape, device and dtype of `conv`, if a layer can stand in for it."""
    if not isinstance(conv, nn.Conv2d):
        raise TypeError(f"expected a Conv2d, but got a {type(conv).__name__}")
    kind = type(conv)
    overrides = kind.forward is not nn.Conv2d.forward or kind._conv_forward is not nn.Conv2d._conv_forward
    if overrides and f"{kind.__module__}.{kind.__qualname__}" not in PLAIN_CONVS:
        raise ValueError(f"{kind.__name__} computes something other than a plain Conv2d")
    if conv.padding_mode != "zeros":
        raise ValueError(f"padding_mode={conv.padding_mode!r} is not supported, only 'zeros'")
    if conv._forward_hooks or conv._forward_pre_hooks or parametrize.is_parametrized(conv):
        raise ValueError("the conv is lazy, or has hooks, pruning or a parametrization that would be lost")
    names = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"
    arguments = {name: getattr(conv, name) for name in names}
    return {**arguments, "bias": conv.bias is not None, "device": conv.weight.device, "dtype": conv.weight.dtype}


def match_state(layer: nn.Module, conv: nn.Conv2d) -> None:
    """Give `layer` the conv's mode, and freeze it if the conv is frozen."""
    layer.train(conv.training).requires_grad_(conv.weight.requires_grad)
    if conv.bias is not None:
        layer.get_parameter("bias").requires_grad_(conv.bias.requires_grad)


def refuse_conv_weights(state_dict: Mapping[str, Any], prefix: str) -> None:
    """A loose load would drop the weights that this layer exists to keep."""
    if prefix + "weight" in state_dict:
        raise RuntimeError(
            f"'{prefix}weight' is a plain conv's weight, but the model has a patched layer there. "
            "Load the stock weights first, and patch afterwards."
        )
