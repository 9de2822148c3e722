"""How the kernels' buffers are padded, and which of them outlive the forward pass."""

import torch

from seafec.ops.spec import Spec, ceil_div

#: SCARF's kernels take channels in blocks of this many.
BLOCK = 16
#: Buffers start, and maps' rows of channels end, on multiples of these, so that loads can be wide.
ALIGNMENT, PITCH = 256, 8


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def kept_buffers(spec: Spec, batch: int, height: int, width: int) -> dict[str, tuple[int, torch.dtype]]:
    """What the backward pass reuses, for an output of this size. The sizes may be symbolic."""
    taps, padded, pitch = spec.geometry.taps, round_up(spec.channels, BLOCK), round_up(spec.each, PITCH)
    cells, pixels = batch * sum(spec.cells(height, width)), batch * height * width * len(spec.scales)
    scarf = {
        "table": (padded * (taps * taps + 2 * taps + 3), torch.float32),
        "moments": (padded * (taps + 1) * (taps + 2) // 2, torch.float64),
        "statistics": (padded * taps * 2, torch.float64),
        "gates": (batch * padded * taps, torch.float32),
        "gate_terms": (batch * spec.channels * taps * 2, torch.float32),
        "projection": (round_up(spec.outputs, PITCH) * padded * taps, spec.dtype),
    }
    mefe = {
        "affine": (3 * len(spec.scales) * 4 * pitch, torch.float32),
        "pooled": (cells * round_up(spec.channels, PITCH), spec.dtype),
        "reduced": (cells * pitch, torch.float32),
        "context": (cells * pitch, torch.float32),
        "filtered": (pixels * pitch, spec.dtype),
        "mixed": (pixels * pitch, spec.dtype),
    }
    return {**(scarf if spec.span else {}), **(mefe if spec.scales else {})}
