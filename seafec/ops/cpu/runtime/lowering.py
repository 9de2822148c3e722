"""Lower Python functions into the kernels that call them. This leans on Numba's internals more than any other file.

Numba's own `register_jitable` optimises each one and makes machine code of it, and then does both again in every
caller. That was most of a cold start. These are only lowered, and the kernel that links them does the rest once.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable


class _Fragment(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, which becomes a part of them."""
    return _register(function, forceinline=True)


def procedure[Function: Callable[..., Any]](function: Function) -> Function:
    """The same for one that is long, or that uses `stack`, which it frees on return."""
    return _register(function, forceinline=False)


def _register[Function: Callable[..., Any]](function: Function, forceinline: bool) -> Function:
    @functools.cache
    def lowered(*kinds: types.Type) -> Any:
        flags: Any = compiler.Flags()
        target = cpu_target.target_context
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.error_model, flags.forceinline = "numpy", forceinline
        library = _Fragment(target.codegen(), function.__name__)
        return compiler.compile_extra(cpu_target.typing_context, target, function, kinds, None, flags, {}, library)

    def typer(*kinds: types.Type) -> Any:
        return lowered(*map(types.unliteral, kinds)).signature

    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = lowered(*signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, result.signature, values)

    typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda context: typer)
    lower_builtin(function, types.VarArg(types.Any))(call)
    return function
