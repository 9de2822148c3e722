"""Turn `patch`'s `targets` into the convs to replace."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from seafec.layers.base import ConvLike
from seafec.patching.registry import PRESETS, class_names

Targets = str | Sequence[str] | Callable[[str, nn.Module], bool] | None
Convs = dict[str, nn.Conv2d | ConvLike]


def find_targets(model: nn.Module, targets: Targets) -> Convs:
    """The convs that `targets` picks, under every name that they have, in the model's order."""
    convs = dict(named_convs(model))
    if targets is None:
        # A DeepLab takes the paper's segmentation places, and anything else its classification ones.
        aspp = _preset(model, convs, "aspp")
        picked = aspp + _preset(model, convs, "bottlenecks") if aspp else _preset(model, convs, "blocks")
        _require(picked, f"seafec knows no block type in this {type(model).__name__}, so pass targets=", convs)
    elif callable(targets):
        picked = [conv for name, conv in convs.items() if targets(name, conv)]
        _require(picked, "the predicate picked no conv", convs)
    else:
        picked = []
        for target in [targets] if isinstance(targets, str) else targets:
            if target in PRESETS:
                found = _preset(model, convs, target)
            else:
                found = [conv for name, conv in convs.items() if fnmatchcase(name, target)]
            picked += _require(found, f"no conv matches the target {target!r}", convs)
        _require(picked, "targets is empty", convs)
    return {name: conv for name, conv in convs.items() if conv in picked}


def named_convs(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Conv2d | ConvLike]]:
    """Every conv and every layer of ours, without the convs inside those layers."""
    for name, child in module._modules.items():
        if isinstance(child, nn.Conv2d | ConvLike):
            yield prefix + name, child
        elif child is not None:
            yield from named_convs(child, f"{prefix}{name}.")


def _preset(model: nn.Module, convs: Convs, preset: str) -> list[nn.Conv2d | ConvLike]:
    finders = PRESETS[preset]
    found = {
        conv
        for block in model.modules()
        for name in class_names(block)
        if name in finders
        for conv in finders[name](block)
    }
    # Beside a depthwise conv, MEFE would be enormous.
    picked = [conv for conv in convs.values() if conv in found and not 1 < conv.groups == conv.in_channels]
    if preset == "bottlenecks":  # the deep ones: those of the last, widest stage
        widest = max((conv.out_channels for conv in picked), default=0)
        picked = [conv for conv in picked if conv.out_channels == widest]
    return picked


def _require(picked: list[nn.Conv2d | ConvLike], problem: str, convs: Convs) -> list[nn.Conv2d | ConvLike]:
    if picked:
        return picked
    names = [name for name, conv in convs.items() if conv.kernel_size != (1, 1)]
    shown = ", ".join(names[:40]) + (f" and {len(names) - 40} more" if len(names) > 40 else "")
    raise ValueError(f"{problem}. Presets: {', '.join(PRESETS)}. Convs larger than 1x1: {shown or 'none'}.")
