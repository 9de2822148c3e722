"""Compile kernels, cache them on disk, and run their tasks on torch's own threads.

A second thread pool would fight torch's, whose idle workers spin between operators. So a kernel is compiled to a
C function of one argument, a frame of 64-bit words, which torch's OpenMP runtime can call directly.
"""

import ctypes
import functools
import hashlib
import inspect
import os
import struct
import sys
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from torch import Tensor

from seafec.ops.cpu.codegen import FLOATS, I64, LANES, CountType, PointerType, primitive
from seafec.ops.cpu.simd import Count, procedure

_HEADER = 2  # a frame starts with the next task and the number of tasks


class Address(int):
    """Where float32 values lie, for a kernel argument that is not a whole contiguous tensor."""


def inside(tensor: Tensor, index: int) -> Address:
    """The address of a flat index, which costs less than a slice."""
    return Address(address(tensor) + 4 * index)


class kernel:
    """Decorates `body(task, *arguments)`. Calling `(tasks, *arguments)` runs it for every task, in any order.

    Arguments are contiguous float32 tensors or `Address`es (which arrive as `Floats`), ints, floats, `Count`s, named
    tuples of ints, and lists of tensors, ints or floats (which arrive as pointers).
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = procedure(body)
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, tasks: int, *arguments: Any) -> None:
        kinds, frame = _frame(tasks, arguments)
        function = self.compiled.get(kinds) or self.compiled.setdefault(kinds, _compile(self.body, kinds))
        start, threads = frame.buffer_info()[0], torch.get_num_threads()
        if threads == 1 or tasks == 1:
            function.ctypes(start)
        elif _openmp is not None:
            _openmp(function.address, start, threads, 0)
        else:
            list(_pool(threads).map(function.ctypes, [start] * threads))


def _frame(tasks: int, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], array]:
    """One word for each argument. Sequences follow, and their word says where."""
    kinds: list[Any] = []
    words: list[int] = [0, tasks]
    tail: list[int] = []
    for argument in arguments:
        kind: Any = type(argument)
        if kind is int or kind is Address:
            word = argument
        elif isinstance(argument, Tensor):
            kind, word = Address, address(argument)
        elif kind is Count:
            kind, word = argument.count, 0
        elif isinstance(argument, float):
            kind, word = float, _bits(argument)
        elif kind is bool:
            kind, word = int, argument
        else:
            word = _HEADER + len(arguments) + len(tail)
            if kind is list:
                kind = (Address if isinstance(argument[0], Tensor) else type(argument[0]),)
                argument = map(_CONVERT[kind[0]], argument)
            tail += argument
        kinds.append(kind)
        words.append(word)
    return tuple(kinds), array("q", words + tail)


def address(tensor: Tensor) -> int:
    if tensor.dtype is not torch.float32 or not tensor.is_cpu or not tensor.is_contiguous():
        raise RuntimeError(f"a CPU kernel needs contiguous float32, but got {tensor.dtype} on {tensor.device}")
    if not (start := tensor.data_ptr()) and tensor.numel():
        raise RuntimeError(f"a CPU kernel cannot read a {type(tensor).__name__} with no memory of its own")
    return start


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


_CONVERT: dict[type, Any] = {Address: address, int: int, float: _bits}


def _numba_type(kind: Any) -> types.Type:
    if isinstance(kind, int):
        return CountType(kind)
    if isinstance(kind, tuple):
        return PointerType(_numba_type(kind[0]))
    if issubclass(kind, tuple):
        return types.NamedUniTuple(types.int64, len(kind._fields), kind)
    return {Address: FLOATS, int: types.int64, float: types.float64}[kind]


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


@primitive(types.RawPointer, returns=types.int64)
def _claim_task(builder: ir.IRBuilder, frame: Any) -> Any:
    """The next task that no thread has taken, or -1."""
    counter = builder.bitcast(frame, I64.as_pointer())
    task = builder.atomic_rmw("add", counter, I64(1), "monotonic")
    return builder.select(builder.icmp_signed("<", task, builder.load(builder.gep(counter, [I64(1)]))), task, I64(-1))


def _work(frame: Any) -> None:
    task = _claim_task(frame)
    while task >= 0:
        body(task, *unpack(frame))  # type: ignore[name-defined]  # noqa: F821
        task = _claim_task(frame)


def _compile(body: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    # Numba's cache cannot key on a closure over functions, so each kernel gets a copy of _work with its own globals.
    scope = {"__name__": __name__, "_claim_task": _claim_task, "body": body, "unpack": _unpacker(kinds)}
    work = FunctionType(_work.__code__, scope)
    # The name is the cache file's. Numba would notice a change in this file alone, so it hashes the others too.
    digest = hashlib.sha1(f"{kinds}{LANES}".encode() + _sources(body.__module__)).hexdigest()[:16]
    work.__qualname__ = f"{body.__name__}_{digest}"
    try:
        return numba.cfunc("void(voidptr)", cache=True)(work)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        return numba.cfunc("void(voidptr)")(work)  # neither the install nor the user's cache folder is writable


@functools.cache
def _sources(name: str) -> bytes:
    """The text of a module, and of each module of this package that it takes a function from."""
    module = sys.modules[name]
    used = {value.__module__ for value in vars(module).values() if isinstance(value, FunctionType)} - {name}
    ours = sorted(other for other in used if other.startswith(__package__))
    return Path(inspect.getfile(module)).read_bytes() + b"".join(map(_sources, ours))


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """For builds of torch without GNU OpenMP."""
    return ThreadPoolExecutor(threads, "seafec")


def _after_fork() -> None:
    """Threads do not survive a fork, and GNU OpenMP would wait for them forever."""
    global _openmp
    _openmp = None
    _pool.cache_clear()


_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _openmp is not None:
    _openmp.argtypes, _openmp.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
