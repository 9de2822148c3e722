"""Swap a model's convs for SEAFEC layers."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from seafec.layers.base import ConvLike
from seafec.layers.mefe import MEFE
from seafec.layers.scarf import SCARF
from seafec.layers.seafec import SEAFEC
from seafec.layers.takeover import conv_arguments, match_state
from seafec.ops.dispatch import backend
from seafec.patching import registry
from seafec.patching.block import SEAFECBlock
from seafec.patching.placement import Example, as_arguments
from seafec.patching.report import PatchReport, Replacement
from seafec.patching.targets import Targets, find_targets, unknown_aspp

LAYERS: dict[str, Any] = {"seafec": SEAFEC, "scarf": SCARF, "mefe": MEFE}


def patch(
    model: nn.Module,
    layer: str = "seafec",
    targets: Targets = None,
    weights: str = "keep",
    *,
    example: Example = None,
    **options: Any,
) -> PatchReport:
    """Replace convs of `model` in place. Build the optimizer afterwards. On any error the model is untouched.

    Args:
        layer: `"seafec"`, `"scarf"` or `"mefe"`.
        targets: presets (`"blocks"`, `"deep-strides"`, `"bottlenecks"`, `"aspp"`) or name patterns
            (`"layer3.*.conv1"`), alone or in a list, or a predicate of a conv's name and the conv. None picks the
            papers' places in a ResNet, a DeepLab or a YOLO, and one conv in each deep stage of any other model.
        weights: `"keep"` leaves the model's outputs as they are. `"reset"` builds the papers' random layers.
        example: an input of the model, or a tuple of its arguments. The report then counts multiply-adds.
        options: the layer's keyword arguments, such as `scales` and `alpha`.
    """
    _check_choices(layer, weights)
    if isinstance(model, nn.Conv2d):
        raise ValueError("a lone conv cannot be replaced in place: use SEAFEC.from_conv(conv)")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("patch the model before wrapping it in DistributedDataParallel, which would miss new weights")
    registry.load_adapters(model)
    convs = find_targets(model, targets, example)
    branches = unknown_aspp(model) if layer == "seafec" and targets in (None, "aspp") else []
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    built: dict[nn.Module, ConvLike] = {}
    rows = []
    for name, conv in convs.items():
        if isinstance(conv, ConvLike):
            raise ValueError(f"the model is already patched: {name} is a {type(conv).__name__}")
        if any(owners[id(weight)] > 1 for weight in conv.parameters()):
            raise ValueError(f"cannot replace {name}: its weights are tied to another module's")
        if conv not in built:
            try:
                # Beside a separable or a very wide branch of an ASPP, MEFE would outweigh the conv.
                alone = conv in branches and conv.in_channels**2 > conv.weight.numel() / 2
                new = build_layer(conv, "scarf", weights) if alone else build_layer(conv, layer, weights, **options)
            except ValueError as error:
                raise ValueError(f"cannot replace {name}: {error}") from error
            built[conv] = new
            rows.append(Replacement(name, type(new).__name__, _count(conv), _count(new)))
    if not any(parameter.requires_grad for parameter in model.parameters()):  # or nothing would be left to train
        for parameter in added_parameters(nn.ModuleList(built.values())).values():
            parameter.requires_grad_()
    before, work = _count(model), _multiply_adds(model, example)
    with swapped(model, {name: built[conv] for name, conv in convs.items()}):
        work_after = _multiply_adds(model, example)
        registry.finish(model)
    return PatchReport(tuple(rows), weights, before, _count(model), work, work_after)


def added_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By name, the parameters of the SEAFEC layers in `model`, less those that hold a replaced conv's weights."""
    added: set[Tensor] = set()
    for module in reversed(list(model.modules())):  # so the outermost layer decides
        if isinstance(module, ConvLike | SEAFECBlock):
            added.update(module.parameters())
        if isinstance(module, ConvLike) and not module.arguments().get("norm", True):
            added -= {getattr(module, "scarf", module).project.weight, module.bias}
    return {name: parameter for name, parameter in model.named_parameters() if parameter in added}


def build_layer(conv: nn.Conv2d, layer: str = "seafec", weights: str = "keep", **options: Any) -> ConvLike:
    """The layer that `patch` would put in place of `conv`."""
    _check_choices(layer, weights)
    if weights == "keep":
        return LAYERS[layer].from_conv(conv, **options)
    new = LAYERS[layer](**conv_arguments(conv), **options)
    match_state(new, conv)
    return new


@contextmanager
def swapped(model: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """Put `layers` into `model` by name, and take them out again if the block raises."""
    places = [(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in layers]
    originals = [parent._modules[child] for parent, child in places]
    for (parent, child), layer in zip(places, layers.values(), strict=True):
        parent._modules[child] = layer
    try:
        yield
    except BaseException:
        for (parent, child), original in zip(places, originals, strict=True):
            parent._modules[child] = original
        raise


def _check_choices(layer: str, weights: str) -> None:
    if layer not in LAYERS:
        raise ValueError(f"layer must be one of {', '.join(LAYERS)}, but is {layer!r}")
    if weights not in ("keep", "reset"):
        raise ValueError(f"weights must be 'keep' or 'reset', but is {weights!r}")
    if (layer, weights) == ("mefe", "keep"):
        raise ValueError("MEFE alone cannot keep a conv's weights: pass weights='reset' to discard them")


def _multiply_adds(model: nn.Module, example: Example) -> int | None:
    if example is None:
        return None
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = copy.deepcopy(model).eval().requires_grad_(False)
    # The counter does not see into the CPU's fused attention.
    with backend("reference"), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*as_arguments(example))
    return counter.get_total_flops() // 2


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
