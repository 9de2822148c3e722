"""What stands where Ultralytics' `Conv` did."""

from torch import Tensor, nn
from ultralytics.nn.modules import Conv, DWConv, RepConv, RepVGGDW

from seafec.layers.base import ConvLike
from seafec.patching.targets import named_convs


class SeafecConv(nn.Module):
    """One of our layers, then the host's norm and activation, under the names that `Conv` gives them.

    It is no subclass of `Conv`, so `fuse()`, which reads `conv.weight`, passes it by.
    """

    def __init__(self, conv: ConvLike, bn: nn.Module, act: nn.Module) -> None:
        super().__init__()
        self.conv, self.bn, self.act = conv, bn, act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))


def our_layers(model: object) -> dict[str, ConvLike]:
    """By name. A path or an exported model has none."""
    convs = named_convs(model) if isinstance(model, nn.Module) else ()
    return {name: conv for name, conv in convs if isinstance(conv, ConvLike)}


def wrap_layers(model: nn.Module) -> None:
    """Replace each `Conv` that now holds one of our layers."""
    layers = our_layers(model)
    for name in layers:
        _check_place(model, name)
    for name, layer in layers.items():
        place = name.rpartition(".")[0]
        old = model.get_submodule(place)
        if isinstance(old, SeafecConv):
            continue
        norm = getattr(old, "bn", nn.Identity())  # a fused Conv has none
        match_norms(layer, norm)
        new = SeafecConv(layer, norm, old.get_submodule("act"))
        new.training = old.training
        vars(new).update({key: vars(old)[key] for key in ("i", "f", "type", "np") if key in vars(old)})
        parent, _, child = place.rpartition(".")
        setattr(model.get_submodule(parent), child, new)


def match_norms(layer: ConvLike, host: nn.Module) -> None:
    """Give the norms inside the settings that they get when training rebuilds the model."""
    if isinstance(host, nn.BatchNorm2d):
        settings = {"eps": host.eps, "momentum": host.momentum}
        layer.apply_norm_settings(dict.fromkeys(layer.norm_settings(), settings))


def _check_place(model: nn.Module, name: str) -> None:
    path = name.split(".")
    owners = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    merged = any(isinstance(owner, RepConv | RepVGGDW) for owner in owners)
    if merged or type(owners[-1]) not in (Conv, DWConv, SeafecConv):
        raise ValueError(f"cannot replace {name}: Ultralytics reads its weight. Pick the conv of a plain Conv module.")
