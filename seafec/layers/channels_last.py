"""What the fused paths of MSEA-Net's blocks share. They work on (N, H, W, C) maps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seafec.ops.dispatch import choose, compute_dtype
from seafec.ops.msea import STEPS, depthwise, plain_pointwise, pointwise


def backend_for(block: nn.Module, x: Tensor, knows: Callable[[nn.Module], bool]) -> str:
    """Numba has the ops in `seafec.ops.msea`. Triton has whole MSCA blocks in inference, with torch's ops between."""
    return choose(block, x, knows, ("numba",) if is_recorded() else ("numba", "triton"))


def is_recorded() -> bool:
    return torch.is_grad_enabled() or torch.compiler.is_compiling()


def holds(sequence: Any, *kinds: type) -> bool:
    """Whether `sequence` is still a `Sequential` of exactly these kinds of module."""
    return isinstance(sequence, nn.Sequential) and tuple(map(type, sequence)) == kinds


def run_fused(fused: Callable[[Tensor, str], Tensor], x: Tensor, backend: str) -> Tensor:
    """`fused` on a (N, C, H, W) or (C, H, W) map. The result has the map's memory format."""
    if x.dim() == 3:
        return run_fused(fused, x[None], backend)[0]
    y = fused(x.permute(0, 2, 3, 1).contiguous(), backend).permute(0, 3, 1, 2)
    return y if x.stride(1) == 1 else y.contiguous()


def is_pointwise(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def _is_depthwise(conv: nn.Conv2d) -> bool:
    size, dilation = conv.kernel_size[0], conv.dilation[0]
    geometry = conv.kernel_size, conv.dilation, conv.padding, conv.stride, conv.padding_mode
    return (
        conv.groups == conv.in_channels == conv.out_channels
        and geometry == ((size | 1,) * 2, (dilation,) * 2, (size // 2 * dilation,) * 2, (1, 1), "zeros")
        and size <= 9
        and dilation <= 16  # the kernels keep a few padded rows on the stack
    )


def convolve(conv: Any, x: Tensor, backend: str, then: str = "none", other: Tensor | None = None) -> Tensor:
    """`conv` and one of the `STEPS`, by the quickest way that it allows: hosts rewrite strides and dilations."""
    fits = x.shape[3] == conv.in_channels  # if not, the conv has the clearest message
    if fits and is_pointwise(conv):
        return linear(x, conv.weight.flatten(1), conv.bias, then, other)
    if fits and _is_depthwise(conv) and conv.bias is not None:
        (y,) = depthwise(backend, x.to(compute_dtype(x)), conv.weight.float(), conv.bias.float(), conv.dilation[0])
    else:
        y = conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return STEPS[then](y, other)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none", other: Tensor | None = None
) -> Tensor:
    if is_cpu_float32(x):
        return pointwise("numba", x, weight, bias, then, other)[0]
    return plain_pointwise(x, weight, bias, then, other)


def is_cpu_float32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == compute_dtype(x) == torch.float32
