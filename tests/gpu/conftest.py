"""These tests run on CUDA where there is a GPU, and otherwise in Triton's interpreter."""

import dataclasses

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")


@pytest.fixture(autouse=True)
def exact_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Half its time goes on overflow checks that it never reads, and on patching `tl` again for every call."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    from seafec.ops.gpu import mefe

    options, call = interpreter_builder.options, InterpretedFunction.__call__

    def call_patched(self, *args, **kwargs):
        ours = self.fn.__module__.startswith("seafec")
        return self.rewrite()(*args, **kwargs) if ours else call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter_builder, "options", dataclasses.replace(options, sanitize_overflow=False))
    monkeypatch.setattr(InterpretedFunction, "__call__", call_patched)
    if not torch.cuda.is_available():  # a loop's turn costs as much as a launch
        monkeypatch.setattr(mefe, "RUN", 2)
        monkeypatch.setattr(mefe, "SUMMING_RUN", 2)
