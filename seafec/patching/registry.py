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


def _deep_strides(net: nn.Module) -> list[nn.Module]:
    """By the stages' names, since a feature extractor drops a ResNet's class, and dilation its strides."""
    stages = [stage for name, stage in net.named_children() if name in ("layer3", "layer4")]
    blocks, finders = [block for stage in stages for block in list(stage.children())[:1]], PRESETS["blocks"]
    return [conv for block in blocks for name in class_names(block) if name in finders for conv in finders[name](block)]


register_preset("deep-strides", "torch.nn.modules.module.Module", _deep_strides)
for _resnet in ("torchvision.models.resnet", "timm.models.resnet"):
    register_preset("blocks", f"{_resnet}.BasicBlock", _first_conv)
    register_preset("blocks", f"{_resnet}.Bottleneck", _second_conv)
    register_preset("bottlenecks", f"{_resnet}.Bottleneck", _second_conv)
register_preset(
    "aspp", "torchvision.models.segmentation.deeplabv3.ASPPConv", lambda branch: [branch.get_submodule("0")]
)
