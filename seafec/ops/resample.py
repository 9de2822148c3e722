"""Pooling, upsampling and cropping that are right and deterministic on every device, and export at any size.

No pool that gets a gradient here is padded or reads a channels-last map. The backward pass of a padded channels-last
`avg_pool2d` is wrong on CUDA (pytorch/pytorch#188344), and that of any channels-last pool on MPS (#175190).
With `training`, a step rounds the same with and without autograd, as reentrant checkpointing expects.
"""

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor

from seafec.ops.torch_private import is_traced


@torch.fx.wrap
def patch_mean(x: Tensor, size: int, stride: int, padding: int, dilation: int, training: bool) -> Tensor:
    """The mean of each patch that a convolution with this geometry reads, its padding's zeros included."""
    if dilation == 1 and padding == size // 2 and _may_pad_pools(x, training):
        return F.avg_pool2d(safe_layout(x), size, stride, padding)
    channels = int(x.shape[1])
    return F.conv2d(x, _box(x, channels, size, 1 / size**2), None, stride, padding, dilation, channels)


@torch.fx.wrap
def minus_blur(x: Tensor, training: bool) -> Tensor:
    """Each pixel less the mean of its 3x3 neighbours inside the map."""
    if _may_pad_pools(x, training):
        return x - F.avg_pool2d(safe_layout(x), 3, 1, 1, count_include_pad=False)
    channels = int(x.shape[1])
    box = _box(x, channels, 3, 1 / 16)  # exact in any precision, and no sum overflows
    sums, shares = F.conv2d(x, box, padding=1, groups=channels), F.conv2d(ones_like(x[:1, :1]), box[:1], padding=1)
    return x - sums / shares if is_traced(x) else x.addcdiv(sums, -shares)  # one pass, which OpenVINO cannot convert


def _may_pad_pools(x: Tensor, training: bool) -> bool:
    """Whether no backward pass can follow. A recorded graph may be trained later, unless it is for ONNX."""
    return _is_onnx_export() if is_traced(x) else not (training or x.requires_grad)


def _box(like: Tensor, channels: int, size: int, value: float) -> Tensor:
    if torch.jit.is_tracing():
        return ones_like(arange(channels * size * size, like)).type_as(like).view(channels, 1, size, size) * value
    return like.new_full((channels, 1, size, size), value)


@torch.fx.wrap
def pool(x: Tensor, scale: int, stride: int, pooling: str) -> Tensor:
    """Average a contiguous map over windows of `scale` output pixels a side, or into a `scale` by `scale` grid."""
    if pooling == "grid":  # unlike adaptive_avg_pool2d, two matrix products export at any size and are deterministic
        return _bins(x, x.shape[2], scale) @ x @ _bins(x, x.shape[3], scale).transpose(0, 1)
    window = scale * stride
    if window == 1:
        return x
    if torch.jit.is_tracing() or _is_onnx_export() or (is_traced(x) and torch.compiler.is_exporting()):
        # OpenVINO refuses a window that is larger than the map.
        sums, shares = (F.avg_pool2d(F.pad(t, [0, window - 1] * 2), window) for t in (x, ones_like(x[:1, :1])))
        return sums / shares
    # With the padding counted, Inductor's gradient is wrong in the last window (pytorch/pytorch#198119).
    return F.avg_pool2d(x, window, ceil_mode=True, count_include_pad=False)


def _bins(like: Tensor, size: int, count: int) -> Tensor:
    pixel, index = arange(size, like), arange(count, like)[:, None]
    inside = (((pixel + 1) * count > index * size) & (pixel * count < (index + 1) * size)).type_as(like)
    return inside / inside.sum(1, keepdim=True)


@torch.fx.wrap
def upsample(x: Tensor, scale: int, height: int, width: int, pooling: str, training: bool) -> Tensor:
    """Bring what `pool` gave back to the output's size, bilinearly."""
    grid = pooling == "grid"
    if scale == 1 and not grid:
        return x
    if (training or x.requires_grad) and not is_traced(x):
        # On CUDA, interpolate's backward pass is not deterministic, and autocast widens its result to float32.
        rows = _interpolation(x, x.shape[2], height if grid else x.shape[2] * scale)
        square = not torch.compiler.is_compiling() and height == width
        columns = rows if square else _interpolation(x, x.shape[3], width if grid else x.shape[3] * scale)
        return rows[:, :height].T @ x @ columns[:, :width]
    if grid:
        return F.interpolate(x, (height, width), mode="bilinear").type_as(x)
    return crop(F.interpolate(x, scale_factor=float(scale), mode="bilinear").type_as(x), height, width)


def _interpolation(like: Tensor, cells: int, pixels: int) -> Tensor:
    """Each cell's weight in each pixel, along one side."""
    identity = torch.eye(cells, device=like.device, dtype=torch.promote_types(like.dtype, torch.float32))
    return F.interpolate(identity[None], pixels, mode="linear")[0].type_as(like)


def crop(x: Tensor, height: int, width: int) -> Tensor:
    if not (torch.compiler.is_compiling() and is_traced(x)):
        return x[..., :height, :width]
    # A slice would tie torch.export's graph to whether anything was cut from its example.
    return x.index_select(-2, arange(height, x)).index_select(-1, arange(width, x))


@torch.fx.wrap
def max_pool(x: Tensor) -> Tensor:
    """A 2x2 max-pool that leaves a side of one pixel as it is."""
    window = 2 if torch.jit.is_tracing() else [1 if side == 1 else 2 for side in x.shape[-2:]]
    return F.max_pool2d(safe_layout(x), window)


def safe_layout(x: Tensor) -> Tensor:
    """On MPS, pools and batch norms have wrong gradients for channels-last maps (pytorch/pytorch#175189)."""
    return x.contiguous() if x.is_mps else x


# A TorchScript trace records the device and dtype of a new tensor as constants, so these derive theirs from a map.


def ones_like(x: Tensor) -> Tensor:
    return torch.ones_like(x) if not torch.jit.is_tracing() or _is_onnx_export() else x.detach().clone().fill_(1)


def arange(count: int, like: Tensor) -> Tensor:
    if not torch.jit.is_tracing() or _is_onnx_export():
        return torch.arange(count, device=like.device)
    return ones_like(like[(0,) * like.dim()].long()).expand(count).cumsum(0) - 1


def _is_onnx_export() -> bool:
    # The first two are cheap, and spare an import of torch.onnx.
    return (torch.jit.is_tracing() or torch.compiler.is_compiling()) and torch.onnx.is_in_onnx_export()
