"""Count a step's ATen calls, bytes moved and peak live bytes. No GPU is needed, and on the meta device no memory."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.models import resnet18
from torchvision.models.segmentation import deeplabv3_resnet50

import seafec
from tests import literal

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
#: These read only the shape of their first argument.
LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "copy_", "fill_", "zero_"}


class Counter(TorchDispatchMode):
    """Counts every op but views and allocations. An op moves each of its inputs and outputs once.

    `held` are tensors from before the step that count toward the peak.
    """

    def __init__(self, held: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.calls = self.moved = self.live = self.peak = 0
        self.by_op: dict[str, int] = {}
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._hold(held)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        inputs, outputs = _tensors((args, {**(kwargs or {}), "out": None})), _tensors(result)
        if func.is_view or name == "_unsafe_view" or not outputs:
            return result
        self._hold(outputs)
        if name not in ALLOCATIONS:
            moved = sum(map(_distinct_bytes, inputs[name in LIKE :] + outputs))
            self.calls, self.moved = self.calls + 1, self.moved + moved
            self.by_op[name] = self.by_op.get(name, 0) + moved
        return result

    def _hold(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._storages:
                self._storages.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def _free(self, size: int) -> None:
        self.live -= size


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast value is read once."""
    return prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.element_size()


class CudaAutocast(TorchFunctionMode):
    """CUDA's autocast rules, on any device, for the ops that our models call."""

    HALF = frozenset(
        {"conv1d", "conv2d", "conv_transpose2d", "linear", "matmul", "__matmul__", "bmm", "einsum", "prelu"}
    )
    FLOAT = frozenset({"exp", "expm1", "log", "pow", "__pow__", "square", "rsqrt", "reciprocal", "interpolate"})
    FLOAT_UNLESS_TOLD = frozenset({"softmax", "log_softmax", "sum", "cumsum"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self.HALF or name in self.FLOAT:
            dtype = torch.float16 if name in self.HALF else torch.float32
            args = [arg.to(dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args]
        elif name in self.FLOAT_UNLESS_TOLD and args[0].is_floating_point() and kwargs.get("dtype") is None:
            kwargs = {**kwargs, "dtype": torch.float32}
        return func(*args, **kwargs)


def training_step(model: nn.Module, x: Tensor, *, autocast: bool = False, deterministic: bool = False) -> Counter:
    """Count a forward and a backward pass. The peak includes the input, the weights and their gradients."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(deterministic)
    try:
        with CudaAutocast() if autocast else nullcontext(), Counter([x, *model.parameters()]) as counter:
            y = tree_leaves(model(x))[0]
            # Tensor.backward would leave the autocast rules behind, and recomputation needs them.
            _engine_run_backward((y,), (torch.empty_like(y),), False, False, (), True, accumulate_grad=True)
    finally:
        torch.use_deterministic_algorithms(before)
    return counter


def layer_step(
    kind: Callable[..., nn.Module], shape: tuple[int, ...], norm: bool, **options: Any
) -> tuple[int, float, float]:
    """A layer's calls, and its bytes moved and peak in inputs. Under autocast the input is float16."""
    dtype = torch.float16 if options.get("autocast") else torch.float32
    with torch.device("meta"):
        layer, x = kind(shape[1], shape[1], norm=norm), torch.empty(shape, dtype=dtype, requires_grad=True)
    counter = training_step(layer, x, **options)
    return counter.calls, counter.moved / x.nbytes, counter.peak / x.nbytes


def model_peak(build: Callable[[], nn.Module], shape: tuple[int, ...], **patch: Any) -> float:
    """In GiB."""
    with torch.device("meta"):
        model, x = build(), torch.empty(shape)
    if patch:
        seafec.patch(model, **patch)
    return training_step(model, x).peak / 2**30


SHAPES: list[tuple[int, ...]] = [(8, 64, 56, 56), (64, 64, 56, 56), (8, 64, 256, 256), (1, 64, 512, 512)]
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], dict[str, Any]]] = {
    "DeepLabV3-R50, ASPP": (partial(deeplabv3_resnet50, weights_backbone=None), (8, 3, 480, 480), {"targets": "aspp"}),
    "ResNet-18": (resnet18, (64, 3, 224, 224), {}),
}


def main() -> None:
    print("| Input | Layer | ATen calls | deterministic | Inputs moved | autocast | Peak, inputs | autocast |")
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    for shape in SHAPES:
        for name, kind in ("ours", seafec.SEAFEC), ("literal", literal.SEAFEC):
            for structure, norm in ("kept", False), ("reset", True):
                full, half = (layer_step(kind, shape, norm, autocast=flag) for flag in (False, True))
                cells = (
                    full[0],
                    layer_step(kind, shape, norm, deterministic=True)[0],
                    full[1],
                    half[1],
                    full[2],
                    half[2],
                )
                print(f"| {_sides(shape)} | {name}, {structure} |", " | ".join(f"{cell:.0f}" for cell in cells), "|")
    print("\n| Peak, GiB | Stock | Kept | Reset |\n|---|---:|---:|---:|")
    for name, (build, shape, patch) in MODELS.items():
        peaks = [model_peak(build, shape), *(model_peak(build, shape, weights=w, **patch) for w in ("keep", "reset"))]
        print(f"| {name}, {_sides(shape)} |", " | ".join(f"{peak:.2f}" for peak in peaks), "|")
    shape = (64, 3, 256, 256)
    ours, theirs = (model_peak(partial(kind, 2), shape) for kind in (seafec.MSEANet, literal.MSEANet))
    print(f"\nMSEA-Net at {_sides(shape)} peaks at {ours:.1f} GiB, and the literal net at {theirs:.1f}.")


def _sides(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


if __name__ == "__main__":
    main()
