"""Count a step's ATen calls, bytes moved and peak live bytes. No GPU is needed, and on the meta device no memory."""

import weakref
from collections.abc import Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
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
