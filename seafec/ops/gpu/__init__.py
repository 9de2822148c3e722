"""The Triton backend. `layer` lists the launches of a whole layer, `plan` replays them, and the rest are kernels."""

from functools import cache

import torch
import triton

OLDEST_TRITON = (3, 6)


@cache
def why_not(device: torch.device, forced: bool) -> str:
    """Say why the kernels cannot run on `device`, or return "" if they can."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return f"it needs Triton {'.'.join(map(str, OLDEST_TRITON))} or later, not {triton.__version__}"
    if triton.knobs.runtime.interpret:
        return "" if forced else "TRITON_INTERPRET is set"
    if device.type != "cuda" or torch.version.hip:
        return f"it needs an NVIDIA GPU or TRITON_INTERPRET=1, but the input is on {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs compute capability 8.0 or later, which the {torch.cuda.get_device_name(device)} lacks"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its launcher here, and has many ways to miss a C compiler.
        return f"Triton cannot start ({error})"
    return "" if forced else "it has not been proven on a GPU"
