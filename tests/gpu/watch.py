"""Find in the interpreter what only a GPU would otherwise show: races, stray addresses and unwritten memory."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(DEVICE == "cuda", reason="needs Triton's interpreter")


@contextmanager
def watched():
    """Fail a launch that leaves its tensors, or in which one thread touches what another writes.

    New tensors are full of NaN meanwhile. Yields a list of each launch's name and the distinct bytes that it moved.
    """
    launches, reads, writes = [], [], []
    run, load, store = (
        InterpretedFunction.run,
        interpreter_builder.create_masked_load,
        interpreter_builder.create_masked_store,
    )

    def note(accesses, pointers, mask):
        x, y, _ = interpreter_builder.grid_idx
        threads = (x * 2**10 + y) * 2**20 + np.arange(pointers.data.size).reshape(pointers.data.shape)
        size = np.full(threads.shape, pointers.get_element_ty().primitive_bitwidth // 8)
        accesses.append(np.stack([pointers.data.astype(np.int64), threads, size])[:, mask.data.astype(bool)])

    def watched_load(pointers, mask, *rest):
        note(reads, pointers, mask)
        return load(pointers, mask, *rest)

    def watched_store(pointers, values, mask, *rest):
        note(writes, pointers, mask)
        return store(pointers, values, mask, *rest)

    def watched_run(kernel, **arguments):
        reads.clear(), writes.clear()
        run(kernel, **arguments)
        read, written = np.concatenate(reads, 1), np.concatenate(writes, 1)
        addresses, threads, _ = np.concatenate([read, written], 1)
        inside = np.zeros(len(addresses), bool)
        for tensor in filter(torch.is_tensor, arguments.values()):
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            inside |= (addresses >= tensor.data_ptr()) & (addresses <= tensor.data_ptr() + last * tensor.itemsize)
        assert inside.all(), f"{kernel.__name__} leaves its tensors"
        contested = np.isin(addresses, written[0])
        pairs = np.unique(np.stack([addresses[contested], threads[contested]]), axis=1)
        assert pairs.shape[1] == len(np.unique(written[0])), f"{kernel.__name__} has a race"
        moved = sum(part[2, np.unique(part[0], return_index=True)[1]].sum() for part in (read, written))
        launches.append((kernel.__name__, int(moved)))

    torch.use_deterministic_algorithms(True)
    try:
        with (
            patch.object(InterpretedFunction, "run", watched_run),
            patch.object(interpreter_builder, "create_masked_load", watched_load),
            patch.object(interpreter_builder, "create_masked_store", watched_store),
            patch.dict("os.environ", CUBLAS_WORKSPACE_CONFIG=":4096:8"),
        ):
            yield launches
    finally:
        torch.use_deterministic_algorithms(False)
