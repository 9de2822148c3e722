"""Hand an MSCA block's weights to a backend that runs it as one list of launches, in inference.

Children and tensors are read from the modules' own dicts, since attribute lookups would take longer than the kernels.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from seafec.layers.channels_last import is_cpu_float32, is_recorded
from seafec.ops.dispatch import compute_dtype, load
from seafec.ops.msea import Settings

#: Each conv's kernel size and dilation, in the order that the block applies them.
_BUILT = [(1, 1), (3, 1), (3, 1), (1, 1), (5, 1), (7, 3), (1, 1), (1, 1), (1, 1), (1, 1)]
_GEOMETRIES = [((size, size), (1, 1), (size // 2 * step,) * 2, (step, step), "zeros") for size, step in _BUILT]
_SE = ["AdaptiveAvgPool2d", "Conv2d", "ReLU", "Conv2d", "Sigmoid"]


def run_on_gpu(block: Any, x: Tensor) -> Tensor | None:
    """The output of an intact block, or None if the kernels do not fit it or `x`."""
    if block.out_channels % 32 or x.dim() != 4 or x.shape[1] != block.in_channels:
        return None
    if (described := _describe(block)) is None:
        return None
    return load("seafec.ops.gpu.msca_steps").forward(x, described[0], compute_dtype(x), described[1])


def finish_on_cpu(block: Any, raw: Tensor) -> Tensor | None:
    """The same from the output of the block's first conv, on (N, H, W, C)."""
    if is_recorded() or not is_cpu_float32(raw):
        return None
    kernels = load("seafec.ops.cpu.msea")
    if not kernels.msca_fits(block.out_channels):
        return None
    described = _describe(block)
    if described is None or any(tensor.dtype is not torch.float32 for tensor in described[0]):
        return None
    return kernels.msca_forward(raw, *described)


def _describe(block: Any) -> tuple[list[Tensor], Settings] | None:
    """The block's `MSCA_TENSORS` and settings, or None if one of its parts was changed."""
    width, children = block.out_channels, block._modules
    stages = [list(children[name]._modules.values()) for name in ("first", "second", "third")]
    spa, se = children["spa"]._modules, list(children["se"]._modules.values())
    if [type(part).__name__ for part in se] != _SE or se[0].output_size != 1:
        return None
    attend_in, _, wide, dilated, attend_out = spa["attend"]._modules.values()
    convs = [*(conv for conv, _, _ in stages), attend_in, wide, dilated, attend_out, spa["project"], se[1], se[3]]
    geometries = [(conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode) for conv in convs]
    parts = [part._parameters for part in (*convs[:3], *(norm for _, norm, _ in stages), *convs[3:])]
    tensors = [part.get("weight") for part in parts] + [part.get("bias") for part in parts[3:]]
    if geometries != _GEOMETRIES or any(part.get("bias") is not None for part in parts[:3]):
        return None
    if [tensor if tensor is None else tensor.shape for tensor in tensors] != _shapes(block.in_channels, width):
        return None
    return tensors, tuple([(norm.eps, act.negative_slope) for _, norm, act in stages])


@cache
def _shapes(inputs: int, width: int) -> list[tuple[int, ...]]:
    half, quarter = width // 2, width // 4
    sizes = [(half, inputs), (quarter, half), (quarter, quarter), (width, width), (width, 1), (width, 1)]
    sizes += [(width, width), (width, width), (quarter, width), (width, quarter)]
    convs = [(*size, side, side) for size, (side, _) in zip(sizes, _BUILT, strict=True)]
    return [*convs[:3], *((conv[0],) for conv in convs[:3]), *convs[3:], *((conv[0],) for conv in convs)]
