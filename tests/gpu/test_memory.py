"""What the interpreter's results cannot show."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from benchmarks.gpu import count_step, kernel_bytes, without_autocast_on_meta
from seafec import SEAFEC
from seafec.check.parity import step
from seafec.ops import layer as fused_op
from seafec.ops.gpu import gather, launch, mefe_kernels, norms, scarf_kernels, weights
from tests.gpu.watch import needs_interpreter, watched


@launch.kernel
def add_neighbour(values, reach, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)
    tl.store(values + lane, tl.load(values + lane + reach, lane < 4), lane < 4)


@needs_interpreter
@pytest.mark.parametrize(("reach", "fault"), [(1, "has a race"), (6, "leaves its tensors")])
def test_the_watcher_sees_a_planted_fault(reach, fault):
    with watched(), pytest.raises(AssertionError, match=fault):
        launch.Pass().launch(add_neighbour, 4, values=torch.zeros(16)[:8], reach=reach)


@needs_interpreter
@pytest.mark.parametrize("channels_last", [False, True])
def test_no_offset_overflows_past_two_to_the_32_elements(channels_last, monkeypatch):
    """Runs the last program of every launch, and the last turn of every long loop, without memory."""
    builder, run, launched = interpreter.interpreter_builder, interpreter.InterpretedFunction.run, set()
    binary_op = builder.binary_op

    def checked(left, right, operation):
        result = binary_op(left, right, operation)
        if left.data.dtype == np.int32 and operation in (np.add, np.subtract, np.multiply):
            assert (result.data == operation(left.data.astype(np.int64), right.data)).all(), "32 bits overflow"
        return result

    def without_memory(kernel, **arguments):
        launched.add(kernel.__name__)
        run(kernel, **{k: torch.empty(1, dtype=v.dtype) if torch.is_tensor(v) else v for k, v in arguments.items()})

    def ones(pointers, *_):
        dtype = pointers.get_element_ty()
        return interpreter.TensorHandle(np.ones(pointers.data.shape, interpreter._get_np_dtype(dtype)), dtype)

    for module in interpreter, gather, mefe_kernels, norms, scarf_kernels, weights:
        monkeypatch.setattr(module, "range", lambda *a: range(*a)[-1 if len(range(*a)) > 16 else 0 :], raising=False)
    monkeypatch.setattr(builder, "binary_op", checked)
    monkeypatch.setattr(builder, "create_masked_load", ones)
    monkeypatch.setattr(builder, "create_masked_store", lambda *_: None)
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", without_memory)
    monkeypatch.setattr("seafec.ops.gpu.scarf.SLICE_BYTES", 2**40)
    layout, size = (torch.channels_last, 1) if channels_last else (torch.contiguous_format, 3)
    layer = SEAFEC(128, 128, size, scales=(1,), device="meta")
    x = torch.empty(600, 128, 256, 256, device="meta", memory_format=layout, requires_grad=True)
    with without_autocast_on_meta():
        y = fused_op.run("triton", layer, x)
    y.backward(y)
    assert x.numel() > 2**32 and {"tap_gradients", "upsample_gradient", "input_gradient"} <= launched


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("kept", [False, True])
def test_a_training_step_is_lean(dtype, channels_last, kept, monkeypatch):
    monkeypatch.undo()  # so that the work is divided as on a GPU
    counts = count_step((64, 64, 56, 56), dtype, kept, channels_last)
    assert counts.launches <= 61 and counts.moved <= 130 and counts.saved <= 4


@needs_interpreter
def test_the_count_of_bytes_covers_what_the_kernels_touch(monkeypatch):
    layer, x, counted = SEAFEC(32, 32, scales=(1, 2, 3)), torch.randn(2, 32, 4, 2), []
    launch_kernel = interpreter.InterpretedFunction.__getitem__

    def count(kernel, grid):
        def run(**arguments):
            counted.append(kernel_bytes(kernel.__name__, arguments))
            launch_kernel(kernel, grid)(**arguments)

        return run

    monkeypatch.setattr(interpreter.InterpretedFunction, "__getitem__", count)
    with watched() as launches:
        step(layer, x, call=lambda x: fused_op.run("triton", layer, x))
    assert [name for (name, moved), bound in zip(launches, counted, strict=True) if moved > bound + 1] == []
