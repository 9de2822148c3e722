"""Where the layers go in a model whose blocks no preset knows: one conv in each deep stage, within a budget."""

import copy
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from seafec.layers.seafec import SEAFEC
from seafec.layers.takeover import conv_arguments

Example = Tensor | tuple[Any, ...] | None

STAGES = 4
BUDGET = 0.2  # of the stock model's parameters, and of its estimated time
SIDES = (224, 256, 384, 512, 128, 64, 32, 28)
#: Methods that merge a block's convs for deployment, by reading their weights.
MERGERS = ("fuse", "reparameterize", "switch_to_deploy")
_ADD_A_BLOCK = "Add a seafec.SEAFECBlock between two of its stages instead, which starts as the identity"


def choose_convs(model: nn.Module, convs: dict[str, Any], taken: list[Any], example: Example) -> list[Any]:
    """The best conv that the budget still allows at each resolution, from the coarsest. `taken` is paid for first.

    Every conv is priced as a default SEAFEC, so that all layers and options get the same places.
    """
    added = {name: count for name, conv in convs.items() if conv not in taken and (count := _added_parameters(conv))}
    if not added:
        raise ValueError(f"no conv past its stem is a plain Conv2d with an odd, square kernel. {_ADD_A_BLOCK}")
    try:
        trace = _trace(model, convs, example)
    except ValueError:
        # A wrapper, such as a LightningModule, need not take images itself.
        if len(children := {name.partition(".")[0] for name in convs}) == 1 and not children & convs.keys():
            with suppress(ValueError):
                inner = {name.partition(".")[2]: conv for name, conv in convs.items()}
                return choose_convs(model.get_submodule(children.pop()), inner, taken, None)
        raise
    costs = {name: _added_work(convs[name], pixels) for name, pixels in trace.pixels.items()}
    on_maps = [name for name in costs if name in added and name not in trace.passed_over and trace.pixels[name][0] > 4]
    free = [name for name in on_maps if name not in trace.read]
    if not on_maps:
        raise ValueError(f"it reads its convs' weights, or uses them on single pixels or as its head. {_ADD_A_BLOCK}")
    if not free:
        raise ValueError(
            "its blocks merge their convs for deployment, which a patched one cannot. Merge them first, as "
            "timm.utils.reparameterize_model does, and patch the result"
        )

    parameters = BUDGET * sum(parameter.numel() for parameter in model.parameters())
    work = BUDGET * trace.work - sum(cost for name, cost in costs.items() if convs[name] in taken) / 2  # SCARF's share
    chosen: dict[int, str] = {}
    for name in sorted(free, key=lambda name: (trace.pixels[name][0], _rank(convs[name]))):
        stage = trace.pixels[name][0]
        if stage not in chosen and len(chosen) < STAGES and added[name] <= parameters and costs[name] <= work:
            chosen[stage], parameters, work = name, parameters - added[name], work - costs[name]
    # In a very small model, any one layer is over the budget.
    return [convs[name] for name in chosen.values() or [min(free, key=costs.__getitem__)]]


def _rank(conv: nn.Conv2d) -> tuple[bool, bool, bool]:
    """Dense 3x3 convs come first, then 1x1 convs that expand, then any other dense conv, and grouped ones last."""
    pointwise = conv.kernel_size == conv.stride == (1, 1)  # a strided one is a shortcut
    return conv.groups > 1, conv.kernel_size != (3, 3), not (pointwise and conv.out_channels > conv.in_channels)


def _added_parameters(conv: nn.Conv2d) -> int:
    """Zero for a conv that reads the image, and for one that no layer can take over."""
    with suppress(ValueError):
        if conv.in_channels >= 8:
            arguments: dict[str, Any] = {**conv_arguments(conv), "device": "meta"}
            layer = SEAFEC(**arguments, norm=False)
            return sum(p.numel() for p in layer.parameters()) - sum(p.numel() for p in conv.parameters())
    return 0


# Time is estimated, since a measurement would pick other convs on another day. The unit is a multiply-add, and the
# constants for a value in memory and for a call were fitted to CPU inference on one image.
def _stock_work(module: Any, x: Tensor, y: Tensor) -> int:
    return y.numel() * module.weight[0].numel() + 35 * (x.numel() + y.numel()) + 2_000_000


def _added_work(conv: nn.Conv2d, calls: list[int]) -> int:
    per_value = 5 * conv.kernel_size[0] ** 4 + conv.in_channels // 2 + conv.out_channels + 150
    return sum(pixels * conv.in_channels * per_value + 15_000_000 for pixels in calls)


class _Trace:
    """Runs a copy of the model, and merges its blocks. Notes the convs' output sizes, and whose weights were read."""

    def __init__(self, model: nn.Module, convs: dict[str, Any], inputs: tuple[Any, ...]) -> None:
        self.pixels: dict[str, list[int]] = {}
        self.read: set[str] = set()
        self.work, self.last = 0, ""
        model = copy.deepcopy(model).eval()  # a forward pass may fill caches
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.register_forward_hook(self._count)
        for name in convs:
            parent, _, child = name.rpartition(".")
            if not isinstance(conv := model.get_submodule(name), _Watched):
                model.get_submodule(parent)._modules[child] = _Watched(conv, name, self).eval()
        with torch.no_grad():
            model(*inputs)
            self.passed_over = self.read | {self.last}
            for block, method in product(list(model.modules())[1:], MERGERS):
                if hasattr(type(block), method):
                    with suppress(Exception):  # it has merged already, or the name means something else
                        getattr(block, method)()

    def __deepcopy__(self, memo: Any) -> "_Trace":  # torch's own fusion reads a copy of the conv
        return self

    def _count(self, module: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        self.work, self.last = self.work + _stock_work(module, inputs[0], y), ""


class _Watched(nn.Module):
    def __init__(self, conv: nn.Module, name: str, trace: _Trace) -> None:
        super().__init__()
        self.conv, self.place, self.trace = conv, name, trace

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        y = self.conv(*args, **kwargs)
        self.trace.pixels.setdefault(self.place, []).append(y.shape[-2] * y.shape[-1])
        self.trace.last = self.place if self.conv.kernel_size == (1, 1) else ""
        return y

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            self.trace.read.add(self.place)
        return self._modules["conv"] if name == "conv" else getattr(self._modules["conv"], name)


def _trace(model: nn.Module, convs: dict[str, Any], example: Example) -> _Trace:
    """Blank images come before the example, so that giving one does not move the layers."""
    first = next(iter(convs.values()))
    counts = dict.fromkeys([first.in_channels, 3, min(conv.in_channels for conv in convs.values())])
    images = ((first.weight.new_zeros(1, bands, side, side),) for side in SIDES for bands in counts)
    errors = []
    for inputs in [*images, *([] if example is None else [as_arguments(example)])]:
        try:
            return _Trace(model, convs, inputs)
        except Exception as error:  # models refuse an input in any way that they like
            errors.append(repr(error))
    raise ValueError(f"it does not run on a blank image ({errors[0]}). Give example=, an input that it takes")


def as_arguments(example: Example) -> tuple[Any, ...]:
    return example if isinstance(example, tuple) else (example,)
