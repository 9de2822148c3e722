"""What the fused paths of MSEA-Net's blocks share. They work on (N, H, W, C) maps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seafec.ops.dispatch import choose, compute_dtype
from seafec.ops.msea import depthwise
from seafec.ops.pages import empty_map

#: The backends that have the ops in `seafec.ops.msea`.
BACKENDS = ("numba",)


def backend_for(block: nn.Module, x: Tensor, knows: Callable[[nn.Module], bool]) -> str:
    return choose(block, x, knows, BACKENDS)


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


def convolve(conv: Any, x: Tensor, backend: str, plus: Tensor | None = None) -> Tensor:
    """`conv(x) + plus` by the quickest way that the conv allows, since hosts rewrite strides and dilations."""
    fits = x.shape[3] == conv.in_channels  # if not, the conv has the clearest message
    if fits and is_pointwise(conv):
        return linear(x, conv.weight.flatten(1), conv.bias, plus)
    if fits and _is_depthwise(conv) and conv.bias is not None:
        (y,) = depthwise(backend, x.to(compute_dtype(x)), conv.weight.float(), conv.bias.float(), conv.dilation[0])
    else:
        y = conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return y if plus is None else y + plus


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, plus: Tensor | None = None) -> Tensor:
    """`F.linear(x, weight, bias) + plus`. `plus` may have any shape that lists the same pixels in the same order."""
    rows, shape = x.flatten(0, -2), (*x.shape[:-1], weight.shape[0])
    if plus is None:
        start = bias
    elif may_overwrite(x):
        y = torch.add(plus, 0 if bias is None else bias, out=empty_map(plus.shape))
        return y.view(-1, shape[-1]).addmm_(rows, weight.T).view(shape)
    else:
        start = (plus if bias is None else plus + bias).reshape(-1, shape[-1])
    out = empty_map((rows.shape[0], shape[-1])) if may_overwrite(x) else None
    y = torch.mm(rows, weight.T, out=out) if start is None else torch.addmm(start, rows, weight.T, out=out)
    return y.view(shape)


def concatenate(maps: list[Tensor]) -> Tensor:
    shape = (*maps[0].shape[:3], sum(x.shape[3] for x in maps))
    return torch.cat(maps, 3, out=empty_map(shape) if may_overwrite(maps[0]) else None)


def may_overwrite(x: Tensor) -> bool:
    """Whether this is float32 inference on the CPU, where steps write into buffers that they choose."""
    recorded = torch.is_grad_enabled() or torch.compiler.is_compiling()
    return x.is_cpu and not recorded and x.dtype == compute_dtype(x) == torch.float32
