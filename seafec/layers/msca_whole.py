"""Run an MSCA block as one list of Triton launches, in inference.

Children and tensors are read from the modules' own dicts, since attribute lookups would take longer than the kernels.
"""

from typing import Any

from torch import Tensor

from seafec.ops.dispatch import compute_dtype, load

#: Each conv's kernel size and dilation, in the order that the block applies them.
_BUILT = [(1, 1), (3, 1), (3, 1), (1, 1), (5, 1), (7, 3), (1, 1), (1, 1), (1, 1), (1, 1)]
_GEOMETRIES = [((size, size), (1, 1), (size // 2 * step,) * 2, (step, step), "zeros") for size, step in _BUILT]
_SE = ["AdaptiveAvgPool2d", "Conv2d", "ReLU", "Conv2d", "Sigmoid"]


def run_msca(block: Any, x: Tensor) -> Tensor | None:
    """The output of an intact block, or None if the kernels do not fit its width, its convs or `x`."""
    width, children = block.out_channels, block._modules
    stages = [list(children[name]._modules.values()) for name in ("first", "second", "third")]
    spa, se = children["spa"]._modules, list(children["se"]._modules.values())
    if width % 32 or x.dim() != 4 or [type(part).__name__ for part in se] != _SE or se[0].output_size != 1:
        return None
    attend_in, _, wide, dilated, attend_out = spa["attend"]._modules.values()
    convs = [*(conv for conv, _, _ in stages), attend_in, wide, dilated, attend_out, spa["project"], se[1], se[3]]
    geometries = [(conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode) for conv in convs]
    parts = [part._parameters for part in (*convs[:3], *(norm for _, norm, _ in stages), *convs[3:])]
    tensors = [part["weight"] for part in parts] + [part["bias"] for part in parts[3:]]
    half, quarter = width // 2, width // 4
    sizes = [(half, x.shape[1]), (quarter, half), (quarter, quarter), (width, width), (width, 1), (width, 1)]
    sizes += [(width, width), (width, width), (quarter, width), (width, quarter)]
    found = [(conv.out_channels, conv.in_channels // conv.groups) for conv in convs]
    if geometries != _GEOMETRIES or found != sizes or any(tensor is None for tensor in tensors):
        return None
    if any(part["bias"] is not None for part in parts[:3]):
        return None
    settings = tuple([(norm.eps, act.negative_slope) for _, norm, act in stages])
    return load("seafec.ops.gpu.msca_steps").forward(x, tensors, compute_dtype(x), settings)
