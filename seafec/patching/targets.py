"""Turn `patch`'s `targets` into the convs to replace."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from seafec.layers.base import ConvLike
from seafec.patching.placement import Example, choose_convs
from seafec.patching.registry import PRESETS, class_names

Targets = str | Sequence[str] | Callable[[str, nn.Module], bool] | None
Convs = dict[str, nn.Conv2d | ConvLike]


def find_targets(model: nn.Module, targets: Targets, example: Example = None) -> Convs:
    """The convs that `targets` picks, under every name that they have, in the model's order."""
    convs = dict(named_convs(model))
    if targets is None:
        picked = _default(model, convs, example)
    elif callable(targets):
        picked = [conv for name, conv in convs.items() if targets(name, conv)]
        _require(picked, "the predicate picked no conv", convs)
    else:
        picked = []
        for target in [targets] if isinstance(targets, str) else targets:
            if target in PRESETS:
                found = _preset(model, convs, target) or (unknown_aspp(model) if target == "aspp" else [])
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


def unknown_aspp(model: nn.Module) -> list[nn.Conv2d | ConvLike]:
    """The branches of an ASPP that no preset knows: convs of one shape at three or more dilations above 1."""
    if any(name in PRESETS["aspp"] for module in model.modules() for name in class_names(module)):
        return []
    alike = defaultdict(list)
    for name, conv in named_convs(model):
        if conv.dilation[0] > 1:  # branches are siblings, so their names differ in numbers alone
            alike[re.sub(r"\d+", "", name), conv.in_channels, conv.out_channels].append(conv)
    pyramids = [convs for convs in alike.values() if 3 <= len(convs) == len({conv.dilation for conv in convs})]
    return [conv for convs in pyramids for conv in convs]


def _default(model: nn.Module, convs: Convs, example: Example) -> list[nn.Conv2d | ConvLike]:
    """The paper's places for segmentation or for classification, and else those that the model's structure gives."""
    if aspp := _preset(model, convs, "aspp"):
        return aspp + _preset(model, convs, "bottlenecks")
    # Layers that are there already are picked again, for `patch` to refuse.
    picked = _preset(model, convs, "blocks") or [conv for conv in convs.values() if isinstance(conv, ConvLike)]
    aspp = unknown_aspp(model)
    try:
        picked = picked or choose_convs(model, convs, aspp, example)
    except ValueError as error:
        _require(aspp, f"seafec finds no place in this {type(model).__name__}: {error}. Or pass targets=", convs)
    return picked + aspp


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
