"""The Triton backend. Start at `entry`. Importing this file loads no Triton, since most runs never need it."""

import importlib.util
import logging
from functools import cache

import torch

from seafec.ops.gpu import record

OLDEST_TRITON, OLDEST_CARD = (3, 6), (7, 5)


@cache
def why_not(device: torch.device, forced: bool) -> str:
    """Say why the kernels cannot run on `device`, or why `auto` leaves them, or return ""."""
    if not record.is_interpreted():
        if device.type != "cuda" or torch.version.hip:
            return f"it needs an NVIDIA GPU or TRITON_INTERPRET=1, but the input is on {device}"
        if torch.cuda.get_device_capability(device) < OLDEST_CARD:
            return f"it needs compute capability 7.5 or later, which the {torch.cuda.get_device_name(device)} lacks"
    if importlib.util.find_spec("triton") is None:  # as on Windows, where no check could help
        return "Triton is not installed"
    reason = "" if forced else record.why_unproven(device)
    if reason:
        _log_once(f"seafec takes the reference path on this GPU: {reason}.")
    return reason or _why_triton_fails()


@cache
def _log_once(line: str) -> None:
    logging.getLogger("seafec").warning(line)


def _why_triton_fails() -> str:
    try:
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
            return f"it needs Triton {'.'.join(map(str, OLDEST_TRITON))} or later, not {triton.__version__}"
        if not record.is_interpreted():
            triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its launcher here, and has many ways to miss a C compiler.
        return f"Triton cannot start ({error})"
    return ""
