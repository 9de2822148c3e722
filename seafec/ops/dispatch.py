"""Decide which backend runs a layer, and say why another cannot."""

import importlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from seafec.ops.norms import shares_statistics
from seafec.ops.torch_private import constant_when_compiled, has_global_hooks, is_traced, is_watched
from seafec.ops.unmodified import Checked, refuse_quantisation, why_modified

PACKAGES = {"numba": "seafec.ops.cpu", "triton": "seafec.ops.gpu"}
BACKENDS = ("auto", "reference", *PACKAGES)
#: Beyond these, compiling takes minutes.
LARGEST_KERNEL = {"numba": 7, "triton": 3}

# Process-wide, like torch's own backend flags, so that autograd's threads see it. The newest open block decides.
_blocks: list[tuple[str, object]] = [("auto", None)]
#: Why a backend cannot be imported or compiled in this process.
_failures: dict[str, str] = {}


class BackendError(RuntimeError):
    """A forced backend cannot run this call."""


class KernelError(BackendError):
    """A kernel could not be compiled. Nothing has been written yet, so the reference path can take over."""


class Choice(NamedTuple):
    backend: str
    #: Why no fused backend runs, or "".
    reason: str = ""
    #: Whether the layer has to call its own children, once and on the whole input.
    as_written: bool = False


#: Lists to which `choose` adds each layer and its choice.
observers: list[list[tuple[Checked, Choice]]] = []


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force `"reference"`, `"numba"` or `"triton"` inside a `with` block. The default is `"auto"`."""
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join(BACKENDS)}")
    _blocks.append(block := (name, object()))
    try:
        yield
    finally:
        _blocks.remove(block)


def choose(layer: Checked, x: Tensor, backends: Sequence[str] = tuple(PACKAGES)) -> Choice:
    """How `layer` runs on `x`, where `backends` have kernels for it."""
    if layer.is_stand_in:
        return Choice("reference", as_written=True)
    asked, reason = _blocks[-1][0], _why_as_written(layer, x)
    if reason or x.is_quantized:
        refuse_quantisation(layer, x)
    name, as_written = asked if asked != "auto" else "numba" if reason or x.is_cpu else "triton", bool(reason)
    if not reason:
        reason = "it was asked for" if name == "reference" else _why_not(name, layer, x, backends, asked != "auto")
    if reason and asked in PACKAGES:
        raise BackendError(f"the {name} backend cannot run {type(layer).__name__}: {reason}")
    choice = Choice("reference" if reason else name, reason, as_written)
    for seen in observers:
        seen.append((layer, choice))
    return choice


def give_up(name: str, error: Exception) -> None:
    """Under `auto`, leave a backend that has failed, with one warning."""
    if _blocks[-1][0] == name:
        raise error
    if name not in _failures:
        _failures[name] = f"the {name} kernels failed ({type(error).__name__}: {error})"
        warnings.warn(f"seafec takes the slower reference path, since {_failures[name]}", RuntimeWarning, stacklevel=2)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a convolution of `x` would return here."""
    device = x.device.type
    if x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def load(name: str) -> ModuleType:
    """Import a backend's module, once."""
    try:
        return sys.modules.get(name) or importlib.import_module(name)
    except Exception as error:  # the kernels reach into their compiler, which can change in any way
        raise KernelError(f"{name} cannot be imported: {error!r}") from error


def _why_as_written(layer: Checked, x: Tensor) -> str:
    if is_traced(x):
        return "it is being traced, exported or transformed"
    return "a global module hook is registered" if has_global_hooks() else why_modified(layer)


def _why_not(name: str, layer: Checked, x: Tensor, backends: Sequence[str], forced: bool) -> str:
    if name not in backends:
        return f"{name} has no kernels for this layer"
    if is_watched():
        return "a dispatch mode is watching every op"
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"the kernels do not compute in {x.dtype}"
    if x.numel() == 0:
        return "the input is empty"
    if shares_statistics(layer):  # and ranks that chose differently would wait for each other forever
        return "its norms share statistics between processes"
    kernel_size, largest = getattr(layer, "kernel_size", (1,))[0], LARGEST_KERNEL[name]
    if kernel_size > largest:
        return f"the kernels are unrolled over the taps, up to {largest}x{largest}"
    if name == "triton" and x.numel() // x.shape[1] >= 2**30:
        return "the batch has 2**30 pixels or more"
    if name == "triton" and x.shape[1] * x.shape[3] >= 2**23:  # offsets along a row are 32 bits
        return "a row of the input has 2**23 values or more"
    if reason := why_not_on(name, x.device, forced):
        return reason
    weight = [*layer.parameters(), x][0] if torch.compiler.is_compiling() else next(layer.parameters(), x)
    if weight.device != x.device or (weight.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type)):
        return f"the input is {x.dtype} on {x.device}, but the weights are {weight.dtype} on {weight.device}"
    return ""


@constant_when_compiled
def why_not_on(name: str, device: torch.device, forced: bool) -> str:
    """Say why a backend cannot run on `device`, or return "" if it can."""
    if not forced and device.type not in ("cpu", "cuda"):
        return f"there are no kernels for {device}"
    if name in _failures:
        return _failures[name]
    try:
        return load(PACKAGES[name]).why_not(device, forced)
    except KernelError as error:
        if not forced:
            give_up(name, error)
        return _failures.get(name, str(error))
