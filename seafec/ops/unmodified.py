"""The one check that a layer still computes the paper's equation, so that something faster may stand in for it."""

from contextlib import suppress
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.fx import Proxy

from seafec.ops.torch_private import has_hooks

#: The methods in which our layers write their equations.
EQUATION = ("reference", "attention", "features", "gate", "edges", "alpha")


class Checked(nn.Module):
    """A module that remembers the parts that it was built with. Its `__init__` ends with `record_parts`."""

    #: The nearest class of ours.
    stock_class: ClassVar[type["Checked"]]
    #: The first part of the equation that a subclass replaces, or "".
    overridden: ClassVar[str]
    as_built: list[Any] | None = None
    #: True on the copies that `stand_in` makes, which only ever run their equation.
    is_stand_in = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        stock = cls.stock_class = next(base for base in cls.__mro__ if base.__module__.startswith("seafec."))
        added = [name for base in cls.__mro__[: cls.__mro__.index(stock)] for name in vars(base)]
        cls.overridden = next((name for name in added if name in EQUATION and hasattr(stock, name)), "")

    def arguments(self) -> dict[str, Any]:
        """The plain values that build this structure again."""
        raise NotImplementedError

    def record_parts(self) -> None:
        self.as_built = [_settings(part) for part in _parts(self)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "as_built"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        with suppress(AttributeError, ValueError):  # swapped parts may not give their arguments
            self.as_built = self.stock_class(**self.arguments(), device="meta").as_built


def why_modified(layer: Checked) -> str:
    """Say what was done to `layer` that only its own methods and children can honour, or return "".

    Hooks on the layer itself, and the mode, eps and momentum of its norms, leave it unmodified.
    """
    if method := _replaced_method(layer):
        return f"its {method} is overridden"
    parts, built = _parts(layer), layer.as_built or []
    for index, part in enumerate(parts):
        if has_hooks(part):
            return f"a {type(part).__name__} inside it has a hook"
        if index >= len(built) or _settings(part) != built[index]:
            return f"a {type(part).__name__} inside it is not the module that it was built with"
    return "" if len(parts) == len(built) else "a module inside it was removed"


def refuse_quantisation(layer: nn.Module, x: Tensor) -> None:
    """`torch.ao` would take the layer apart, and the pieces would fail obscurely or be far off."""
    suspects, quantised = ([x.tracer], False) if isinstance(x, Proxy) else (layer.modules(), x.is_quantized)
    if quantised or any(type(one).__module__.startswith(("torch.ao.nn", "torch.ao.quant")) for one in suspects):
        raise NotImplementedError(
            f"torch.ao cannot quantise {type(layer).__name__}. Keep it in floating point: between a DeQuantStub and a "
            "QuantStub with `qconfig = None`, or as a non-traceable class in FX mode. Or quantise the ONNX export."
        )


def _parts(layer: nn.Module) -> list[Any]:
    """`layer.modules()` without the layer, in a tenth of the time."""
    parts: list[Any] = []
    for part in layer._modules.values():
        if part is not None:
            parts += [part, *_parts(part)] if part._modules else [part]
    return parts


def _replaced_method(layer: Checked) -> str:
    for name in EQUATION:
        if name in layer.__dict__:
            return name
    return layer.overridden


def _settings(part: Any) -> tuple[Any, ...]:
    """All that decides what `part` computes, but for its tensors and the numbers that the kernels read."""
    kind, replaced = type(part), "forward" in part.__dict__
    if isinstance(part, (nn.Conv2d, nn.Conv1d, nn.ConvTranspose2d)):
        sampling = part.kernel_size, part.stride, part.padding, part.dilation, part.output_padding, part.padding_mode
        unbiased = part._parameters.get("bias", True) is None
        return kind, replaced, part.in_channels, part.out_channels, part.groups, sampling, unbiased
    if kind is nn.BatchNorm2d or kind is nn.SyncBatchNorm:
        return replaced, part.num_features, part.affine, part.track_running_stats, part._buffers["running_mean"] is None
    if isinstance(part, Checked):
        return kind, replaced, _replaced_method(part)
    if isinstance(part, nn.PReLU):
        return kind, replaced, part.num_parameters
    return kind, replaced, part.output_size if kind is nn.AdaptiveAvgPool2d else len(part._modules)


def stand_in(module: Any, kind: type | None = None, **tensors: Any) -> Any:
    """A copy of `module` that shares its tensors, but for those given, and is not touched by later changes to it.

    Its norms leave their running statistics alone, so that no batch counts twice, and share none.
    """
    state = {name: value for name, value in vars(module).items() if name not in tensors}
    children = {name: child if child is None else stand_in(child) for name, child in module._modules.items()}
    parameters, buffers = {**module._parameters, **tensors}, {**module._buffers}
    if buffers.get("num_batches_tracked") is not None:
        kind, state["momentum"], buffers["num_batches_tracked"] = nn.BatchNorm2d, 0.0, None
    twin: Any = object.__new__(kind or type(module))
    vars(twin).update(state, _modules=children, _parameters=parameters, _buffers=buffers, is_stand_in=True)
    return twin
