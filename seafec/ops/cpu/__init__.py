"""The Numba backend. Kernels are vectorised over channels, so no stride, dilation or map size is a special case."""

import numba
import torch


def why_not(device: torch.device, forced: bool) -> str:
    if device.type != "cpu":
        return f"it runs on the CPU, and the input is on {device}"
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return "NUMBA_DISABLE_JIT is set"
    return ""
