"""Pretrained weights into a model with our layers. Left alone, Ultralytics skips every key that does not match."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from ultralytics.nn.modules import Conv
from ultralytics.utils import LOGGER

from seafec.integrations.ultralytics.building import record
from seafec.integrations.ultralytics.conv import SeafecConv, match_norms, our_layers
from seafec.integrations.ultralytics.table import Options, build, describe, planned_layers
from seafec.layers.base import ConvLike
from seafec.patching.patch import swapped
from seafec.patching.targets import named_convs

FIRST_CONV = "model.0.conv"  # Ultralytics fits this one to another number of bands


def load(stock: Callable[..., Any], model: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
    """Put plain convs back for Ultralytics to fill, then convert them. On a refusal the model is untouched."""
    source = weights.get("ema") or weights["model"] if isinstance(weights, dict) else weights
    ours, theirs = our_layers(model), our_layers(source)
    if not ours and not theirs:
        return stock(model, weights, *args, **kwargs)
    if lost := [name for name in theirs if name not in ours]:
        raise ValueError(
            f"the weights have a {type(theirs[lost[0]]).__name__} at {lost[0]} and this model does not, so it would "
            "be lost. Open that checkpoint itself with YOLO(...), or load it into the yaml that it was trained from."
        )
    if fused := _norms(model) & _norms(source, present=False):
        raise ValueError(
            f"the weights were fused for inference, so training would start without the norm of {min(fused)}. "
            "Open the checkpoint again, and train before fuse() or, in Ultralytics 8.3, before predict() and val()."
        )
    plan = {f"model.{name}": options for name, options in planned_layers(model.yaml, model.model).items()}
    offered = dict(named_convs(source))
    stand_ins: dict[str, Any] = {}
    skipped: dict[str, nn.Module] = {}
    for name, layer in ours.items():
        asked, other = plan[name].get("weights"), offered.get(name)
        if other is None or not _fits(layer, other, name) or (asked == "reset" and name not in theirs):
            skipped[name] = _plain_conv(layer)  # soaks up whatever the weights hold under that name
        elif isinstance(other, ConvLike):
            if describe(other) != describe(layer):
                stand_ins[name] = _like(other, layer, asked, name)
        elif plan[name]["layer"] == "mefe":
            raise ValueError(f"MEFE alone cannot keep the weights of {name}: give it `weights: reset` in the yaml")
        else:
            stand_ins[name] = _plain_conv(layer)
    with swapped(model, stand_ins | skipped):
        result = stock(model, weights, *args, **kwargs)
    for name, layer in ours.items():
        wrapper, new = model.get_submodule(name.rpartition(".")[0]), stand_ins.get(name, layer)
        if isinstance(new, nn.Conv2d):
            new = build(new, plan[name] | {"weights": "keep"})
        wrapper.conv = new
        match_norms(new, wrapper.bn)
    if stand_ins:
        record(model)
    if skipped:
        LOGGER.warning(
            f"No pretrained weights went into {', '.join(skipped)}: "
            "the yaml says `weights: reset` there, or the checkpoint has no conv of that name and shape."
        )
    return result


def _norms(model: nn.Module, present: bool = True) -> set[str]:
    """The names of the `Conv` modules that still have their norm, or of those that have lost it."""
    convs = ((name, module) for name, module in model.named_modules() if isinstance(module, Conv | SeafecConv))
    return {name for name, conv in convs if isinstance(getattr(conv, "bn", None), _NormBase) == present}


def _fits(layer: ConvLike, other: nn.Conv2d | ConvLike, name: str) -> bool:
    sizes = ["out_channels", "kernel_size", "groups"]
    if name != FIRST_CONV or isinstance(other, ConvLike):
        sizes.append("in_channels")
    return all(getattr(layer, size) == getattr(other, size) for size in sizes)


def _like(other: ConvLike, layer: ConvLike, asked: str | None, name: str) -> ConvLike:
    """A layer with the structure of the trained `other`, in whatever the yaml leaves open."""
    trained = describe(other)
    wanted: Options = describe(layer) | {"weights": asked or trained["weights"]}
    for key, value in wanted.items():
        if key != "alpha" and trained.get(key) != value:  # alpha is only a starting value
            raise ValueError(f"the weights at {name} were trained with {key}={trained.get(key)}, not {key}={value}")
    return build(_plain_conv(layer), trained)


def _plain_conv(layer: ConvLike) -> nn.Conv2d:
    weight = next(layer.parameters())
    shape = layer.in_channels, layer.out_channels, *layer.geometry, layer.groups, layer.bias is not None
    conv = nn.Conv2d(*shape, device=weight.device, dtype=weight.dtype)  # type: ignore[misc, arg-type]
    return conv.train(layer.training).requires_grad_(weight.requires_grad)
