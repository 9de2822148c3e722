"""Compile kernels, and run their tasks on torch's own threads.

A second thread pool would fight torch's, whose idle workers spin between operators. So a kernel is compiled to a
C function of one argument, a frame of 64-bit words, which torch's OpenMP runtime can call directly.
"""

import ctypes
import functools
import hashlib
import os
import struct
import textwrap
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor

from seafec.ops.cpu.runtime.cache import cached_cfunc
from seafec.ops.cpu.runtime.codegen import FLOATS, I64, LANES, CountType, PointerType, call, primitive
from seafec.ops.cpu.runtime.lowering import procedure
from seafec.ops.cpu.runtime.simd import Count
from seafec.ops.dispatch import KernelError
from seafec.ops.torch_private import NATIVE_LIBRARY

_HEADER = 3  # a frame starts with the next task, the number of tasks and the number of threads


@dataclass(frozen=True)
class Input:
    """An argument that a `Program` fills in when it runs."""

    slot: int
    offset: int = 0


class Number(Input):
    """A float."""


class Place(Input):
    """Where float32 values lie. Adding to it moves on by so many values."""

    def __add__(self, values: int) -> "Place":
        return Place(self.slot, self.offset + 4 * values)


class kernel:
    """Decorates `body(task, *arguments)`. Calling `(tasks, *arguments)` runs it for every task, in any order.

    Arguments are contiguous float32 tensors or `Place`s (which arrive as `Floats`), ints, floats or `Number`s,
    `Count`s, named tuples of ints, and lists of places, ints or floats (which arrive as pointers).
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = procedure(body)
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, tasks: int, *arguments: Any) -> None:
        threads = torch.get_num_threads()
        function, words = self.bind(tasks, threads, arguments)
        frame = array("q", words)
        run(function, frame.buffer_info()[0], min(tasks, threads))

    def bind(self, tasks: int, threads: int, arguments: tuple[Any, ...]) -> tuple[Any, list[Any]]:
        """The compiled function and its frame: a word for each argument, then the sequences that words point to."""
        kinds, words = [], [0, tasks, threads]
        tail: list[Any] = []
        for argument in arguments:
            if isinstance(argument, list | tuple):
                kinds.append((_kind(argument[0]),) if isinstance(argument, list) else type(argument))
                words.append(_HEADER + len(arguments) + len(tail))
                tail += map(word, argument) if isinstance(argument, list) else argument
            else:
                kinds.append(_kind(argument))
                words.append(word(argument))
        key = tuple(kinds)
        return self.compiled.get(key) or self.compiled.setdefault(key, _compile(self.body, key)), words + tail


def run(function: Any, frame: int, threads: int) -> None:
    if threads <= 1:
        function.ctypes(frame)
    elif _openmp is not None:
        _openmp(function.address, frame, torch.get_num_threads(), 0)  # a smaller team would end the other threads
    else:
        list(_pool(torch.get_num_threads()).map(function.ctypes, [frame] * threads))


def _kind(argument: Any) -> Any:
    if isinstance(argument, Tensor | Place):
        return Place
    if isinstance(argument, Count):
        return argument.count
    return float if isinstance(argument, float | Number) else int


def word(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        if argument.dtype is not torch.float32 or not argument.is_contiguous():
            raise RuntimeError(f"a CPU kernel needs contiguous float32, but got {argument.dtype}")
        return addresses([argument])[0]
    if isinstance(argument, float):
        return struct.unpack("q", struct.pack("d", argument))[0]
    return 0 if isinstance(argument, Count) else argument


def addresses(tensors: list[Tensor]) -> list[int]:
    starts = [tensor.data_ptr() if tensor.is_cpu else 0 for tensor in tensors]
    if 0 in starts and (bad := [t for t, start in zip(tensors, starts, strict=True) if not start and t.numel()]):
        raise RuntimeError(f"a CPU kernel cannot read a {type(bad[0]).__name__} with no memory on the CPU")
    return starts


def _numba_type(kind: Any) -> types.Type:
    if isinstance(kind, int):
        return CountType(kind)
    if isinstance(kind, tuple):
        return PointerType(_numba_type(kind[0]))
    if issubclass(kind, tuple):
        return types.NamedUniTuple(types.int64, len(kind._fields), kind)
    return {Place: FLOATS, int: types.int64, float: types.float64}[kind]


def _unpacker(kinds: tuple[Any, ...]) -> Any:
    result = types.Tuple([_numba_type(kind) for kind in kinds])

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        frame, members = builder.bitcast(values[0], I64.as_pointer()), []
        for index, member in enumerate(result):
            slot, value_type = builder.gep(frame, [I64(_HEADER + index)]), context.get_value_type(member)
            sequence = builder.gep(frame, [builder.load(slot)])
            if isinstance(member, PointerType) and member != FLOATS:
                members.append(builder.bitcast(sequence, value_type))
            else:
                source = sequence if isinstance(member, types.BaseTuple) else slot
                members.append(builder.load(builder.bitcast(source, value_type.as_pointer())))
        return context.make_tuple(builder, result, members)

    return intrinsic(lambda typing, frame: (result(frame), emit))


@primitive(types.RawPointer, returns=types.UniTuple(types.int64, 2))
def _claim_tasks(builder: ir.IRBuilder, frame: Any) -> Any:
    """A range of tasks that no thread has taken. Neighbours share cache lines, so it is long while many are left."""
    counter = builder.bitcast(frame, I64.as_pointer())
    tasks, threads = (builder.load(builder.gep(counter, [I64(index)])) for index in (1, 2))
    left = builder.sub(tasks, builder.load_atomic(counter, "monotonic", 8))
    size = call(builder, "llvm.smax.i64", I64, builder.sdiv(left, builder.shl(threads, I64(1))), I64(1))
    start = builder.atomic_rmw("add", counter, size, "monotonic")
    return cgutils.pack_array(builder, [start, call(builder, "llvm.smin.i64", I64, builder.add(start, size), tasks)])


def _work(frame: Any) -> None:
    task, stop = _claim_tasks(frame)
    while task < stop:
        body(task, *unpack(frame))  # type: ignore[name-defined]  # noqa: F821
        task, stop = (task + 1, stop) if task + 1 < stop else _claim_tasks(frame)


def _compile(body: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    try:
        # Numba's cache cannot key on a closure over functions, so each kernel gets its own _work and globals.
        scope = {"__name__": __name__, "_claim_tasks": _claim_tasks, "body": body, "unpack": _unpacker(kinds)}
        work = FunctionType(_work.__code__, scope)
        # The name is the cache file's. Numba would notice a change in this file alone, so it hashes the others too.
        digest = hashlib.sha1(f"{body.__module__}{kinds}{LANES}".encode() + _sources()).hexdigest()[:16]
        work.__qualname__ = f"{body.__name__}_{digest}"
        return cached_cfunc(work)
    except Exception as error:  # a change in Numba's internals can raise anything
        cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 200)}"
        raise KernelError(f"Numba {numba.__version__} cannot compile {body.__name__} ({cause})") from error


@functools.cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """For builds of torch without GNU OpenMP."""
    return ThreadPoolExecutor(threads, "seafec")


def _after_fork() -> None:
    """Threads do not survive a fork, and GNU OpenMP would wait for them forever."""
    global _openmp
    _openmp = None
    _pool.cache_clear()


_openmp = getattr(ctypes.CDLL(NATIVE_LIBRARY), "GOMP_parallel", None)
if _openmp is not None:
    _openmp.argtypes, _openmp.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
