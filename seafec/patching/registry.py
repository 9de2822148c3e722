"""What `patch` knows about host models. Adapters add theirs on import.

Classes are named by their full import path, so that knowing a host does not import it.
"""

import importlib
from collections.abc import Callable, Iterable

from torch import nn

Finder = Callable[[nn.Module], Iterable[nn.Module]]
Finisher = Callable[[nn.Module], None]

PRESETS: dict[str, dict[str, Finder]] = {}
_FINISHERS: dict[str, Finisher] = {}
_ADAPTERS = {"ultralytics": "seafec.integrations.ultralytics", "mmseg": "seafec.integrations.mmseg"}


def register_preset(preset: str, block: str, find: Finder) -> None:
    """Make `targets=preset` pick the convs that `find` returns from every module of class `block`."""
    PRESETS.setdefault(preset, {})[block] = find


def register_resnet(module: str) -> None:
    """Give the presets for ResNets the `BasicBlock` and `Bottleneck` classes of this Python module."""
    for preset in "blocks", "deep-strides":
        register_preset(preset, f"{module}.BasicBlock", _first_conv)
    for preset in "blocks", "deep-strides", "bottlenecks":
        register_preset(preset, f"{module}.Bottleneck", _second_conv)


def register_finisher(host: str, finish: Finisher) -> None:
    """Call `finish` on every module of class `host` once `patch` or `load` has swapped its convs.

    If it raises, the convs are put back, so it must check everything before it changes anything.
    """
    _FINISHERS[host] = finish


def load_adapters(model: nn.Module) -> None:
    """Import the adapter of each framework that `model` has modules from."""
    packages = {name.partition(".")[0] for module in model.modules() for name in class_names(module)}
    for package in packages & _ADAPTERS.keys():
        importlib.import_module(_ADAPTERS[package])


def finish(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name in class_names(module):
            if name in _FINISHERS:
                _FINISHERS[name](module)


def class_names(module: nn.Module) -> list[str]:
    return [f"{kind.__module__}.{kind.__qualname__}" for kind in type(module).__mro__]


def _first_conv(block: nn.Module) -> list[nn.Module]:
    return [block.get_submodule("conv1")]


def _second_conv(block: nn.Module) -> list[nn.Module]:
    return [block.get_submodule("conv2")]


for _resnet in ("torchvision.models.resnet", "timm.models.resnet"):
    register_resnet(_resnet)
register_preset(
    "aspp", "torchvision.models.segmentation.deeplabv3.ASPPConv", lambda branch: [branch.get_submodule("0")]
)
