"""These tests run on CUDA where there is a GPU, and otherwise in Triton's interpreter. They need only pytest."""

import dataclasses
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
pytest.importorskip("triton", minversion="3.6")


@pytest.fixture(autouse=True)
def exact_float32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """A third of its time goes on overflow checks whose results it never reads."""
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
