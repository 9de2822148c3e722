"""Numba types for raw pointers and SIMD registers, and the glue that defines operations on them in LLVM IR."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
I32, I64 = ir.IntType(32), ir.IntType(64)
REGISTER = ir.VectorType(ir.FloatType(), LANES)


class PointerType(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Pointer[{element}]")


class VectorsType(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vectors[{count}]")


class CountType(types.Dummy):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Count[{count}]")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, manager.lookup(kind.element).get_value_type().as_pointer())


@register_model(VectorsType)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorsType) -> None:
        super().__init__(manager, kind, ir.ArrayType(REGISTER, kind.count))


register_model(CountType)(models.OpaqueModel)
FLOATS = PointerType(types.float32)


def primitive(*kinds: Any, returns: Any, implements: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *arguments)` callable from kernels on arguments of these Numba type classes.

    `emit` gets Vectors as lists of registers and a Count as an int, and returns Vectors as a list.
    `returns` is a type, or a function of the arguments' types. `implements` names an operator to define.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def typer(*given: Any) -> Any:
            if len(given) != len(kinds) or not all(map(isinstance, given, kinds)):
                return None
            return returns if isinstance(returns, types.Type) else returns(*given)

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            result = emit(builder, *map(functools.partial(_unwrap, context, builder), signature.args, values))
            if result is None:
                return context.get_dummy_value()
            return cgutils.pack_array(builder, result) if isinstance(result, list) else result

        parameters = [inspect.Parameter(f"a{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(kinds))]
        typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        type_callable(implements or emit)(lambda context: typer)
        lower_builtin(implements or emit, *kinds)(lower)
        return emit

    return define


def _unwrap(context: Any, builder: ir.IRBuilder, kind: types.Type, value: Any) -> Any:
    if isinstance(kind, VectorsType):
        return cgutils.unpack_tuple(builder, value, kind.count)
    if isinstance(kind, CountType):
        return kind.count
    if isinstance(kind, types.Number):
        return context.cast(builder, value, kind, types.int64 if isinstance(kind, types.Integer) else types.float32)
    return value


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def constant(value: float, element: ir.Type = REGISTER.element) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, LANES), [value] * LANES)


def shuffle(builder: ir.IRBuilder, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast(builder: ir.IRBuilder, scalar: Any) -> Any:
    register = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, I32(0))
    return shuffle(builder, register, register, [0] * LANES)
