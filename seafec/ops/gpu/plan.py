"""List a sequence of launches once for each shape, and replay it with a few microseconds of Python for each.

A plan holds offsets into named arenas and no tensor, so one plan serves every layer of the same shape.
"""

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from seafec.ops.gpu.buffers import ALIGNMENT, round_up

INTERPRETED = triton.knobs.runtime.interpret
#: How many plans to remember: enough for every layer of a model at every size of multi-scale training.
PLANS = 4096


def kernel(*aligned: str) -> Callable[[Any], Any]:
    """`triton.jit`, blind to the value of every argument but the `aligned` pointers, so that no size recompiles."""

    def decorate(function: Any) -> Any:
        names = inspect.signature(function).parameters
        return triton.jit(function, do_not_specialize=[n for n in names if n not in aligned and not n.isupper()])

    return decorate


class Buffer(NamedTuple):
    """Values of `dtype` from byte `offset` of an arena."""

    arena: str
    offset: int
    dtype: torch.dtype

    def at(self, index: int) -> "Buffer":
        return self._replace(offset=self.offset + index * self.dtype.itemsize)

    def tensor(self, arenas: dict[str, Tensor]) -> Tensor:
        arena = arenas[self.arena].detach()
        data = arena.as_strided([arena.numel()], [1]).view(torch.uint8)[self.offset :]
        return data[: len(data) - len(data) % self.dtype.itemsize].view(self.dtype)


class Step(NamedTuple):
    """A kernel on a grid or, without a grid, a Python function."""

    function: Any
    grid: tuple[int, ...]
    arguments: list[Any]
    options: dict[str, Any]

    def bound(self, arenas: dict[str, Tensor]) -> list[Any]:
        return [value.tensor(arenas) if isinstance(value, Buffer) else value for value in self.arguments]

    def compile(self) -> Any:
        # A stand-in for a tensor needs only its dtype and its alignment.
        values = [
            _Pointer(value.dtype, value.offset) if isinstance(value, Buffer) else value for value in self.arguments
        ]
        return self.function.run(*values, grid=self.grid, warmup=True, **self.options)


class _Pointer:
    def __init__(self, dtype: torch.dtype, offset: int) -> None:
        self.dtype, self.data_ptr = dtype, lambda: offset


class Plan:
    """Launches in order. A kernel's arguments come by name from `values`, unless the launch gives them."""

    def __init__(self, **values: Any) -> None:
        self.values = values
        self.steps: list[Step] = []
        self.bytes = {"scratch": ALIGNMENT, "kept": 0}
        self._used = dict.fromkeys(self.bytes, 0)
        self._replay: list[Any] = []

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def allocate(self, size: int, dtype: torch.dtype = torch.float32, arena: str = "scratch") -> Buffer:
        buffer = Buffer(arena, self._used[arena], dtype)
        self._used[arena] += round_up(size * dtype.itemsize, ALIGNMENT)
        self.bytes[arena] = max(self.bytes[arena], self._used[arena])
        return buffer

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Later steps may overwrite the scratch that is allocated inside."""
        used = self._used["scratch"]
        yield
        self._used["scratch"] = used

    def launch(self, function: Any, grid: tuple[int, ...], **values: Any) -> None:
        options = {name: values.pop(name) for name in list(values) if name in ("num_warps", "num_stages")}
        assert values.keys() <= set(function.arg_names), values.keys() - set(function.arg_names)
        arguments = [values[name] if name in values else self.values[name] for name in function.arg_names]
        self.steps.append(Step(function, (*grid, 1, 1)[:3], arguments, options))

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        self.steps.append(Step(function, (), list(arguments), {}))

    def compile(self) -> list[Any]:
        """Each step's binary. What Triton's caches lack is compiled on all cores."""
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
            binaries = [step.compile() if step.grid else None for step in self.steps]
        return [binary.result() if isinstance(binary, triton.FutureKernel) else binary for binary in binaries]

    def run(self, device: torch.device, **arenas: Tensor) -> None:
        """Launch on the current stream of `device`. Every arena must start on a multiple of 16 bytes."""
        arenas["scratch"] = torch.empty(self.bytes["scratch"], dtype=torch.uint8, device=device)
        if INTERPRETED:
            for step in self.steps:
                (step.function[step.grid] if step.grid else step.function)(*step.bound(arenas))
            return
        with torch.cuda._DeviceGuard(device.index):
            if not self._replay:
                self._replay = [_prepare(*pair) for pair in zip(self.steps, self.compile(), strict=True)]
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            starts = {name: arena.data_ptr() for name, arena in arenas.items()}
            for launcher, template, pointers in self._replay:
                if launcher is None:
                    template.function(*template.bound(arenas))
                    continue
                arguments = template.copy()
                arguments[3] = stream
                for index, arena, offset in pointers:
                    arguments[index] = starts[arena] + offset
                launcher(*arguments)


def _prepare(step: Step, binary: Any) -> tuple[Any, Any, list[tuple[int, str, int]]]:
    """The launcher that Triton itself would call after its look-up, its arguments, and where the pointers go."""
    if binary is None:
        return None, step, []
    launcher = binary.run  # loads the binary, and so sets its `function`
    template = [*step.grid, None, binary.function, binary.packed_metadata, None, None, None, *step.arguments]
    return launcher, template, [(i, v.arena, v.offset) for i, v in enumerate(template) if isinstance(v, Buffer)]


def layout_of(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def dense(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """`tensor` without gaps, at an address that wide loads can start from."""
    if tensor.is_contiguous(memory_format=layout) and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=layout)
