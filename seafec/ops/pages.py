"""Allocate large maps on huge pages."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CACHE_LINE, HUGE_PAGE = 64, 2**21  # bytes


def empty_map(shape: Sequence[int]) -> Tensor:
    """An uninitialised float32 tensor.

    Fresh memory faults once a page, which costs more than a pass over it. NumPy asks Linux for huge pages for large
    arrays, and torch does not.
    """
    count = math.prod(shape)
    if 4 * count < 2 * HUGE_PAGE:  # NumPy's own threshold
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    memory = np.empty(count + CACHE_LINE // 4, np.float32)
    start = -memory.ctypes.data % CACHE_LINE // 4
    return torch.from_numpy(memory[start : start + count].reshape(shape))
