"""Explicit SIMD for Numba kernels, whose own vectoriser gives up on loops like ours.

`Vectors` is a fixed number of registers of LANES float32 values. It takes +, - , * and /, and broadcasts like an
array of shape (count, LANES). `Floats` is a raw pointer that takes + and [], with no bounds check.
"""

import functools
import operator
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from numba.core import types
from numba.extending import typeof_impl

from seafec.ops import spec
from seafec.ops.cpu.runtime.codegen import (
    FLOATS,
    I32,
    I64,
    LANES,
    REGISTER,
    CountType,
    PointerType,
    VectorsType,
    broadcast,
    call,
    constant,
    primitive,
    shuffle,
)
from seafec.ops.cpu.runtime.lowering import inline

type Floats = Any
type Pointers = Any
type Integers = Any
type Vectors = Any
LOG2E = 1.4426950408889634
_LINE, _BYTES = 64, ir.IntType(8).as_pointer()
FUSE = ("contract",)  # lets a multiply and an add become one instruction, and changes nothing about NaN


class Count:
    """A number known when a kernel is compiled, such as how many registers to load. `len` gives it."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count


typeof_impl.register(Count)(lambda value, context: CountType(value.count))
ONE, TWO, THREE, NINE, SQUARE = Count(1), Count(2), Count(3), Count(9), Count(LANES)
primitive(CountType, returns=types.int64, implements=len)(lambda builder, count: I64(count))


def _counted(*given: Any) -> VectorsType:
    return VectorsType(max(kind.count for kind in given if isinstance(kind, VectorsType | CountType)))


# Pointers

for _add in (operator.add, operator.iadd):
    primitive(PointerType, types.Integer, returns=lambda pointer, _: pointer, implements=_add)(
        lambda builder, pointer, offset: builder.gep(pointer, [offset])
    )
primitive(PointerType, types.Integer, returns=lambda pointer, _: pointer.element, implements=operator.getitem)(
    lambda builder, pointer, index: builder.load(builder.gep(pointer, [index]))
)


@primitive(PointerType, types.Integer, types.Type, returns=types.none, implements=operator.setitem)
def _set_item(builder: Builder, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(pointer, [index]))


def _stack(builder: Builder, size: Any, element: ir.Type) -> Any:
    """Uninitialised scratch that lasts for one task. Keep it small, and allocate it outside loops."""
    memory = builder.alloca(element, size)
    memory.align = _LINE
    return memory


stack, stack_integers, stack_pointers = (
    primitive(types.Integer, returns=PointerType(kind))(
        lambda builder, size, element=element: _stack(builder, size, element)
    )
    for kind, element in (
        (types.float32, REGISTER.element),
        (types.int64, I64),
        (FLOATS, REGISTER.element.as_pointer()),
    )
)


@primitive(types.Integer, returns=FLOATS)
def heap(builder: Builder, size: Any) -> Any:
    """Uninitialised scratch of any size, on a cache line, to be given to `release`."""
    block = call(builder, "malloc", _BYTES, builder.add(builder.mul(size, I64(4)), I64(_LINE)))
    start = builder.gep(block, [builder.sub(I64(_LINE), builder.and_(builder.ptrtoint(block, I64), I64(_LINE - 1)))])
    builder.store(block, _before(builder, start))
    return builder.bitcast(start, REGISTER.element.as_pointer())


@primitive(PointerType, returns=types.none)
def release(builder: Builder, start: Any) -> None:
    call(builder, "free", ir.VoidType(), builder.load(_before(builder, start)))


def _before(builder: Builder, start: Any) -> Any:
    """Where `heap` notes the block that malloc gave."""
    return builder.gep(builder.bitcast(start, _BYTES.as_pointer()), [I64(-1)])


# Memory


def _register_at(builder: Builder, pointer: Any, index: int = 0, step: Any = None) -> Any:
    address = builder.gep(pointer, [builder.mul(I64(index), step)]) if index else pointer
    return builder.bitcast(address, REGISTER.as_pointer())


@primitive(PointerType, CountType, types.Integer, returns=_counted)
def load_strided(builder: Builder, pointer: Any, count: int, step: Any) -> list[Any]:
    return [builder.load(_register_at(builder, pointer, index, step), align=4) for index in range(count)]


@primitive(PointerType, VectorsType, types.Integer, returns=types.none)
def store_strided(builder: Builder, pointer: Any, registers: list[Any], step: Any) -> None:
    for index, register in enumerate(registers):
        builder.store(register, _register_at(builder, pointer, index, step), align=4)


@primitive(PointerType, CountType, returns=_counted)
def load(builder: Builder, pointer: Any, count: int) -> list[Any]:
    return load_strided(builder, pointer, count, I64(LANES))


@primitive(PointerType, VectorsType, returns=types.none)
def store(builder: Builder, pointer: Any, registers: list[Any]) -> None:
    store_strided(builder, pointer, registers, I64(LANES))


@primitive(PointerType, VectorsType, returns=types.none)
def accumulate(builder: Builder, pointer: Any, registers: list[Any]) -> None:
    for index, register in enumerate(registers):
        address = _register_at(builder, pointer, index, I64(LANES))
        builder.store(builder.fadd(builder.load(address, align=4), register, flags=FUSE), address, align=4)


def _first_lanes(builder: Builder, count: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))


@primitive(PointerType, types.Integer, returns=VectorsType(1))
def load_first(builder: Builder, pointer: Any, count: Any) -> list[Any]:
    """Up to `count` values, with zeros in the other lanes."""
    arguments = _register_at(builder, pointer), I32(4), _first_lanes(builder, count), constant(0.0)
    return [call(builder, f"llvm.masked.load.v{LANES}f32.p0", REGISTER, *arguments)]


@primitive(PointerType, VectorsType, types.Integer, returns=types.none)
def store_first(builder: Builder, pointer: Any, registers: list[Any], count: Any) -> None:
    """Up to `count` lanes of one register."""
    # A masked store is many times slower than a plain one on AMD.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES))) as (whole, part):
        with whole:
            store(builder, pointer, registers)
        with part:
            arguments = registers[0], _register_at(builder, pointer), I32(4), _first_lanes(builder, count)
            call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


@primitive(PointerType, types.Integer, types.Integer, types.Integer, returns=VectorsType(LANES))
def load_square(builder: Builder, pointer: Any, step: Any, rows: Any, columns: Any) -> list[Any]:
    """Up to LANES rows of up to LANES values, with zeros elsewhere."""
    counts = (builder.select(builder.icmp_signed(">", rows, I64(row)), columns, I64(0)) for row in range(LANES))
    starts = (builder.gep(pointer, [builder.mul(I64(row), step)]) for row in range(LANES))
    return [load_first(builder, start, count)[0] for start, count in zip(starts, counts, strict=True)]


# Arithmetic


def _elementwise(emit: Any, *names: Any) -> Any:
    """Define a two-argument function on Vectors and numbers from its form on two registers."""

    def broadcasting(builder: Builder, *operands: Any) -> list[Any]:
        sides = [side if isinstance(side, list) else [_splat(builder, side)] for side in operands]
        count = max(map(len, sides))
        return [emit(builder, *pair) for pair in zip(*(side * (count // len(side)) for side in sides), strict=True)]

    for name in names or (broadcasting,):
        for kinds in ((VectorsType, VectorsType), (VectorsType, types.Number), (types.Number, VectorsType)):
            primitive(*kinds, returns=_counted, implements=name)(broadcasting)
    return broadcasting


def _splat(builder: Builder, number: Any) -> Any:
    return broadcast(builder, builder.sitofp(number, REGISTER.element) if number.type == I64 else number)


_elementwise(functools.partial(Builder.fadd, flags=FUSE), operator.add, operator.iadd)
_elementwise(functools.partial(Builder.fsub, flags=FUSE), operator.sub, operator.isub)
_elementwise(functools.partial(Builder.fmul, flags=FUSE), operator.mul, operator.imul)
_elementwise(Builder.fdiv, operator.truediv)
#: These two pass on a NaN in their first argument.
maximum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))


@primitive(types.Number, CountType, returns=_counted)
def full(builder: Builder, value: Any, count: int) -> list[Any]:
    return [_splat(builder, value)] * count


@primitive(VectorsType, VectorsType, VectorsType, returns=_counted)
def where_positive(builder: Builder, test: list[Any], chosen: list[Any], otherwise: list[Any]) -> list[Any]:
    triples = zip(test, chosen, otherwise, strict=True)
    return [builder.select(builder.fcmp_ordered(">", t, constant(0.0)), a, b) for t, a, b in triples]


@primitive(VectorsType, returns=VectorsType(1))
def total(builder: Builder, registers: list[Any]) -> list[Any]:
    """The sum of the registers, lane by lane, in three chains that do not wait for each other."""
    add = functools.partial(builder.fadd, flags=FUSE)
    return [functools.reduce(add, (functools.reduce(add, registers[at::3]) for at in range(min(3, len(registers)))))]


@primitive(VectorsType, VectorsType, returns=lambda a, b: VectorsType(a.count + b.count))
def join(builder: Builder, first: list[Any], second: list[Any]) -> list[Any]:
    return first + second


@primitive(VectorsType, returns=_counted)
def transposed(builder: Builder, rows: list[Any]) -> list[Any]:
    """A square of LANES registers, by swapping ever smaller blocks across the diagonal."""
    for block in (LANES >> shift for shift in range(1, LANES.bit_length())):
        upper = [lane - block + LANES if lane & block else lane for lane in range(LANES)]
        lower = [lane + block for lane in upper]
        rows = [
            shuffle(builder, rows[i & ~block], rows[i | block], lower if i & block else upper) for i in range(LANES)
        ]
    return rows


@primitive(VectorsType, returns=_counted)
def sqrt(builder: Builder, registers: list[Any]) -> list[Any]:
    return [call(builder, f"llvm.sqrt.v{LANES}f32", REGISTER, register) for register in registers]


# The minimax polynomial of 2**x on [-0.5, 0.5] that is exact at 0, highest power first. Relative error 1e-7.
_EXP2 = 0.0013264727, 0.0096715126, 0.0555073374, 0.2402224209, 0.6931469776, 1.0
# Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
_ROUNDER = 1.5 * 2**23 + 127


@primitive(VectorsType, returns=_counted)
def exp2(builder: Builder, registers: list[Any]) -> list[Any]:
    """2**x for x below 127. It stops at 2**-80, so that products stay clear of slow denormals."""
    results = []
    for register in registers:
        (x,) = maximum(builder, [register], [constant(-80.0)])
        rounded = builder.fadd(x, constant(_ROUNDER))
        fraction = builder.fsub(x, builder.fsub(rounded, constant(_ROUNDER)))
        value = constant(_EXP2[0])
        for coefficient in _EXP2[1:]:
            value = builder.fadd(builder.fmul(value, fraction, flags=FUSE), constant(coefficient), flags=FUSE)
        power = builder.shl(builder.bitcast(rounded, ir.VectorType(I32, LANES)), constant(23, I32))
        results.append(builder.fmul(value, builder.bitcast(power, REGISTER), flags=FUSE))
    return results


@inline
def sigmoid(x: Vectors) -> Vectors:
    return 1.0 / (1.0 + exp2(minimum(x * -LOG2E, 80.0)))


@inline
def clear(memory: Floats, size: int) -> Floats:
    """Zero `size` values, a multiple of LANES."""
    for index in range(0, size, LANES):
        store(memory + index, full(0.0, ONE))
    return memory


ceil_div = inline(spec.ceil_div)


@inline
def padded(count: int) -> int:
    """`count` rounded up to whole registers."""
    return ceil_div(count, LANES) * LANES


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` even ranges of `count` items."""
    return part * count // parts, (part + 1) * count // parts
