"""Decide which implementation runs a layer, and say why another cannot."""

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals

PACKAGES = {"numba": "seafec.ops.cpu", "triton": "seafec.ops.gpu"}
BACKENDS = ("auto", "reference", *PACKAGES)
#: By backend and whether it is chosen automatically. Beyond these, compiling takes minutes.
LARGEST_KERNEL = {("numba", True): 7, ("numba", False): 7, ("triton", True): 3, ("triton", False): 7}

# Process-wide, like torch's own backend flags, so that autograd's threads see it.
_forced = "auto"
_import_errors: dict[str, str] = {}
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # torch 2.6 has none


class BackendError(RuntimeError):
    """A forced backend cannot run this call."""


class KernelError(BackendError):
    """A kernel could not be compiled. Nothing has been written yet, so the reference path can take over."""


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force `"reference"`, `"numba"` or `"triton"` inside a `with` block. The default is `"auto"`."""
    global _forced
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join(BACKENDS)}")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def choose(
    layer: nn.Module, x: Tensor, knows: Callable[[nn.Module], bool], backends: Sequence[str] = tuple(PACKAGES)
) -> str:
    """Name the backend that runs `layer` on `x`.

    `knows` says whether the layer's fused ops can stand in for a child module, and `backends` have those ops.
    """
    if _forced == "reference":
        return _forced
    reason = why_plain(layer, x, knows)
    if _forced == "auto":
        if reason:
            return "reference"
        name = "numba" if x.is_cpu else "triton"
        return "reference" if _why_not(name, layer, x, backends) else name
    reason = reason or _why_not(_forced, layer, x, backends)
    if reason:
        raise BackendError(f"the {_forced} backend cannot run {type(layer).__name__}: {reason}")
    return _forced


def why_plain(layer: nn.Module, x: Tensor, knows: Callable[[nn.Module], bool]) -> str:
    """Say why `layer` has to call its children one plain torch op at a time, or return "" if it need not."""
    if is_traced(x):
        return "it is being traced, exported or transformed"
    if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
        return "a global module hook is registered"
    children = list(layer._modules.values())
    for child in children:
        if child is None:
            continue
        if child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
            return f"a {type(child).__name__} inside it has a hook"
        if not knows(child) or "forward" in child.__dict__:
            return f"a {type(child).__name__} inside it is not the module that it was built with"
        children.extend(child._modules.values())
    return ""


def is_traced(x: Tensor) -> bool:
    """Whether something other than `torch.compile` is recording or transforming the ops on `x`."""
    if torch.compiler.is_dynamo_compiling():
        # The public is_exporting() is also true under torch.compile in some releases.
        return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else _dynamo_is_exporting()
    return (
        type(x) not in (Tensor, nn.Parameter)
        or torch._C._get_tracing_state() is not None
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _dynamo_is_exporting() -> bool:
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a convolution of `x` would return here."""
    device = x.device.type
    if x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def load(name: str) -> ModuleType:
    """Import a backend's module, once."""
    return sys.modules.get(name) or importlib.import_module(name)


def _why_not(name: str, layer: nn.Module, x: Tensor, backends: Sequence[str]) -> str:
    if name not in backends:
        return "it has no kernels for this layer"
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it does not compute in {x.dtype}"
    if x.numel() == 0:
        return "the input is empty"
    kernel_size, largest = getattr(layer, "kernel_size", (1,))[0], LARGEST_KERNEL[name, _forced == "auto"]
    if kernel_size > largest:
        return f"its kernels are unrolled over the taps, up to {largest}x{largest}"
    if name == "triton" and x.numel() // x.shape[1] >= 2**30:
        return "the batch has 2**30 pixels or more"
    weight = [*layer.parameters(), x][0] if torch.compiler.is_compiling() else next(layer.parameters(), x)
    if weight.device != x.device or (weight.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type)):
        return f"the input is {x.dtype} on {x.device}, but the weights are {weight.dtype} on {weight.device}"
    return why_not_on(name, x.device, _forced != "auto")


def why_not_on(name: str, device: torch.device, forced: bool) -> str:
    if not forced and device.type not in ("cpu", "cuda"):
        return f"it does not run on {device}"
    if name not in _import_errors:
        try:
            load(PACKAGES[name])
            _import_errors[name] = ""
        except ImportError as error:
            _import_errors[name] = f"it cannot be imported ({error})"
    return _import_errors[name] or load(PACKAGES[name]).why_not(device, forced)


# What torch.compiler.assume_constant_result does, without the second that importing dynamo takes.
why_not_on._dynamo_marked_constant = True  # type: ignore[attr-defined]
_dynamo_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
