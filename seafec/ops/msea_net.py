"""Run an unmodified MSEA-Net, or one of its blocks, on the fused CPU ops. Inside, maps are (N, H, W, C)."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.ops import lean
from seafec.ops.describe import parameters_at
from seafec.ops.dispatch import KernelError, choose, compute_dtype, give_up, load
from seafec.ops.msea import depthwise, norm_act, plain_pointwise, pointwise

PIXELS_PER_THREAD = 256 * 256  # in a part of a batch, whose maps then stay in the cache


def fused_net(net: Any, x: Tensor) -> Tensor | None:
    """The logits of a padded image, or None if the net has to run its own equation."""
    return _try(_net, net, x, choose(net, x, ("numba",)).backend, net.in_channels)


def fused_spa(spa: Any, x: Tensor) -> Tensor | None:
    backend = choose(spa, x, ("numba",)).backend
    return None if backend == "reference" else _try(_spa, spa, x, backend, spa.project.in_channels)


def run_msca(block: Any, x: Tensor) -> Tensor:
    backend, _, as_written = choose(block, x, ("numba",))
    if backend != "reference" and block.norm == "batch":
        return block.reference(x)  # of which only the SPA has kernels
    if (y := _try(_stage, block, x, backend, block.in_channels)) is not None:
        return y
    if as_written or torch.compiler.is_compiling() or x.numel() // block.in_channels * block.out_channels < lean.LARGE:
        return block.reference(x)
    return lean.recomputed(block, x)


def _try(fused: Callable[[Any, Tensor], Tensor], module: Any, x: Tensor, backend: str, channels: int) -> Tensor | None:
    """`fused` on a (N, C, H, W) or (C, H, W) map. The result has the map's memory format."""
    if backend == "reference" or x.dim() not in (3, 4) or x.shape[-3] != channels:  # the convs have the best message
        return None
    try:
        y = fused(module, (x if x.dim() == 4 else x[None]).permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)
    except KernelError as error:
        give_up(backend, error)
        return None
    y = y if x.dim() == 4 else y[0]
    return y if x.stride(-3) == 1 else y.contiguous()


def _net(net: Any, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return _logits(net, x)
    images = max(PIXELS_PER_THREAD * torch.get_num_threads() // (x.shape[1] * x.shape[2]), 1)
    return torch.cat([_logits(net, part) for part in x.split(images)])


def _logits(net: Any, x: Tensor) -> Tensor:
    skips: list[Tensor] = []
    for stage in net.encoder:
        x = _stage(stage, F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1) if skips else x)
        skips.append(x)
    x = _in_torch(net.bottleneck, x)
    for upsample, stage in zip(net.upsample, net.decoder, strict=True):
        if isinstance(stage, nn.Sequential):
            x = _stage(stage, torch.cat([_in_torch(upsample, x), skips.pop()], 3))
        else:
            x = _finish_msca(stage, _upsample_and_mix(upsample, stage.first[0], x, skips.pop()))
    return _in_torch(net.head, x)


def _upsample_and_mix(upsample: Any, conv: Any, x: Tensor, skip: Tensor) -> Tensor:
    """`conv(cat([upsample(x), skip]))` with neither map built: the upsampling and the 1x1 conv are both linear."""
    weight, width = conv.weight.flatten(1), upsample.out_channels
    of_upsampled, of_skip = weight[:, :width], weight[:, width:]
    pixels, inputs = x.shape[0] * x.shape[1] * x.shape[2], x.shape[3]
    if pixels * (inputs + width) > inputs * width:  # enough to repay multiplying the two weights
        x = _linear(x, F.linear(upsample.weight.flatten(2).mT, of_upsampled).flatten(1).T)
    else:
        x = F.linear((x @ upsample.weight.flatten(1)).unflatten(3, (width, 4)).mT, of_upsampled)
    x = x.reshape(*x.shape[:3], 2, -1).transpose(2, 3).reshape(*skip.shape[:3], -1)  # each pixel becomes 2x2
    return _linear(skip, of_skip, of_upsampled @ upsample.bias, "plus", x)


def _stage(block: Any, x: Tensor) -> Tensor:
    """An MSCA or a `conv_block`."""
    if isinstance(block, nn.Sequential):
        return _activate(block, _in_torch(block[0], x))
    return _finish_msca(block, _linear(x, block.first[0].weight.flatten(1)))


def _finish_msca(block: Any, raw: Tensor) -> Tensor:
    """The steps after the first conv. In float32 inference they are one list of launches."""
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and _is_float32(raw):
        kernels, (tensors, settings) = load("seafec.ops.cpu.msea"), _describe(block)
        fit = [(tensor.shape, tensor.dtype) for tensor in tensors] == _expected(block.in_channels, block.out_channels)
        if fit and kernels.msca_fits(block.out_channels):
            return kernels.msca_forward(raw, tensors, settings)
    x1 = _activate(block.first, raw)
    x2 = _stage(block.second, x1)
    scales = torch.cat([x1, x2, _stage(block.third, x2)], 3)
    refined = _spa(block.spa, scales)
    return scales.addcmul(refined, _in_torch(block.se, refined))


def _describe(block: Any) -> tuple[list[Tensor], tuple[tuple[float, float], ...]]:
    """The block's `MSCA_TENSORS` and `Settings`, from the modules' own dicts, which is quicker than by attribute."""
    children = block._modules
    convs, norms, acts = zip(*(children[name]._modules.values() for name in ("first", "second", "third")), strict=True)
    attend, se = list(children["spa"].attend._modules.values()), list(children["se"]._modules.values())
    biased = [*norms, attend[0], *attend[2:], children["spa"].project, se[1], se[3]]
    slots = [(part, "weight") for part in (*convs, *biased)] + [(part, "bias") for part in biased]
    settings = tuple([(norm.eps, act.negative_slope) for norm, act in zip(norms, acts, strict=True)])
    return parameters_at(slots), settings


@cache
def _expected(inputs: int, width: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The kernels read raw memory, so a weight that was replaced by one of another shape must not reach them."""
    half, quarter = width // 2, width // 4
    sizes = [(half, inputs, 1), (quarter, half, 3), (quarter, quarter, 3), (width, width, 1), (width, 1, 5)]
    sizes += [(width, 1, 7), (width, width, 1), (width, width, 1), (quarter, width, 1), (width, quarter, 1)]
    convs, vectors = [(*size, size[2]) for size in sizes], [size[:1] for size in sizes]
    return [(shape, torch.float32) for shape in (*convs[:3], *vectors[:3], *convs[3:], *vectors)]


def _spa(spa: Any, x: Tensor) -> Tensor:
    first, _, near, far, last = spa.attend
    y = _linear(x, first.weight.flatten(1), first.bias, "relu")
    for conv in near, far:
        (y,) = depthwise(y.to(compute_dtype(y)), conv.weight.float(), conv.bias.float(), conv.dilation[0])
    y = _linear(y, last.weight.flatten(1), last.bias, "times", x)
    return _linear(y, spa.project.weight.flatten(1), spa.project.bias, "plus", x)


def _activate(block: Any, x: Tensor) -> Tensor:
    """The steps of a `conv_block` after its convolution."""
    _, norm, act = block
    return norm_act(x, norm.weight.float(), norm.bias.float(), norm.eps, act.negative_slope)[0]


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none", other: Tensor | None = None
) -> Tensor:
    if _is_float32(x):
        return pointwise(x, weight, bias, then, other)[0]
    return plain_pointwise(x, weight, bias, then, other)


def _in_torch(module: Any, x: Tensor) -> Tensor:
    return module(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _is_float32(x: Tensor) -> bool:
    return x.dtype == compute_dtype(x) == torch.float32
