"""Every use of a private part of torch. When a new release breaks something, look here first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals

flatten_tensors, unflatten_tensors = _flatten_dense_tensors, _unflatten_dense_tensors
foreach_add_, foreach_lerp_ = torch._foreach_add_, torch._foreach_lerp_
assert_on_device = torch._assert_async
without_autocast = torch._C._DisableAutocast
#: The library whose OpenMP threads torch runs on.
NATIVE_LIBRARY = torch._C.__file__


def constant_when_compiled[Function: Callable](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_traced(x: Tensor) -> bool:
    """Whether something other than `torch.compile` is recording or transforming the ops on `x`."""
    if torch.compiler.is_dynamo_compiling():
        return _is_exporting()
    return (
        type(x) not in (Tensor, nn.Parameter)
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


@constant_when_compiled
def _is_exporting() -> bool:
    """Called, not traced: some releases trace this to true under torch.compile too."""
    return torch.compiler.is_exporting()


@contextmanager
def untraced() -> Iterator[None]:
    """Inside a TorchScript trace, compute tensors that enter it as constants."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with torch.no_grad():
            yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def is_watched() -> bool:
    """Whether a dispatch mode, such as a memory tracker, expects to see every op."""
    return not torch.compiler.is_dynamo_compiling() and torch._C._len_torch_dispatch_stack() > 0


def has_global_hooks() -> bool:
    return bool(module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )
