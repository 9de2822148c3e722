"""MSEA-Net, a light U-Net for weeds in drone imagery."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.layers.channels_last import backend_for, is_pointwise, linear, run_fused
from seafec.layers.conv_block import conv_block
from seafec.layers.eeba import EEBA
from seafec.layers.msca import MSCA, knows
from seafec.layers.sobel import Sobel

WIDTHS = (32, 64, 128, 256, 512)
STRIDE = 2 ** len(WIDTHS)
PIXELS_PER_THREAD = 256 * 256  # in a part of a batch, whose maps then stay in the cache


@torch.fx.wrap
def pad_to_stride(x: Tensor, bands: int) -> Tensor:
    """Repeats the last row and column until both sides can be halved at every stage."""
    if not torch.jit.is_tracing() and (x.dim() not in (3, 4) or x.shape[-3] != bands):
        raise ValueError(f"MSEANet expects images of {bands} bands, as (B, {bands}, H, W); got {tuple(x.shape)}")
    below, right = ((side + STRIDE - 1) // STRIDE * STRIDE - side for side in x.shape[-2:])
    return F.pad(x, (0, right, 0, below), mode="replicate")


@torch.fx.wrap
def crop_like(x: Tensor, image: Tensor) -> Tensor:
    if not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        return x[..., : image.shape[-2], : image.shape[-1]].contiguous()
    # A slice would tie an exported graph to whether its example needed padding.
    for dim in (-2, -1):
        x = x.index_select(dim, torch.arange(image.size(dim), device=x.device))
    return x


class MSEANet(nn.Module):
    """A five-stage U-Net of MSCA blocks, with EEBA at the bottleneck.

    (B, in_channels, H, W) -> logits (B, num_classes, H, W), for any H and W. The three flags are the paper's
    ablations: a 3x3 convolution block stands in for MSCA, and a max-pool for EEBA.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 3,
        *,
        msca_encoder: bool = True,
        msca_decoder: bool = True,
        eeba: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_classes < 1 or in_channels < 1:
            raise ValueError(f"num_classes and in_channels must be positive, not {num_classes} and {in_channels}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.num_classes, self.in_channels = num_classes, in_channels
        down, up = (MSCA if flag else conv_block for flag in (msca_encoder, msca_decoder))
        deepest, back = WIDTHS[-1], WIDTHS[::-1]
        self.encoder = nn.ModuleList(
            down(i, o, **factory) for i, o in zip((in_channels, *WIDTHS), WIDTHS, strict=False)
        )
        self.bottleneck = EEBA(deepest, **factory) if eeba else nn.MaxPool2d(2)
        self.upsample = nn.ModuleList(
            nn.ConvTranspose2d(i, o, 2, 2, **factory) for i, o in zip((deepest, *back), back, strict=False)
        )
        self.decoder = nn.ModuleList(up(2 * width, width, **factory) for width in back)
        self.head = nn.Conv2d(WIDTHS[0], num_classes, 1, **factory)

    def forward(self, image: Tensor) -> Tensor:
        x = pad_to_stride(image, self.in_channels)
        backend = backend_for(self, x, _knows)
        if backend == "reference":
            return crop_like(self._logits(x, backend), image)
        # Blocks keep their input's memory format, so one conversion serves them all.
        logits = [self._logits(part.clone(memory_format=torch.channels_last), backend) for part in _parts(x)]
        return crop_like(torch.cat(logits) if x.dim() == 4 else logits[0][0], image)

    def _logits(self, x: Tensor, backend: str) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.encoder:
            x = F.max_pool2d(x, 2) if skips else x
            # The whole net has been checked, so a block need not check itself again.
            x = run_fused(stage.fused, x, backend) if backend == "numba" and type(stage) is MSCA else stage(x)
            skips.append(x)
        x = self.bottleneck(x)
        for upsample, stage in zip(self.upsample, self.decoder, strict=True):
            if backend == "numba" and _can_merge(upsample, stage):
                x = _merged_decoder_stage(upsample, stage, x, skips.pop(), backend)
            else:
                x = stage(torch.cat([upsample(x), skips.pop()], -3))
        return self.head(x)


def _knows(part: nn.Module) -> bool:
    """All these treat each image alone, which lets a batch run in parts."""
    return knows(part) or type(part) in (EEBA, Sobel, nn.ConvTranspose2d, nn.MaxPool2d, nn.ModuleList)


def _parts(x: Tensor) -> Sequence[Tensor]:
    if x.dim() == 3:
        return [x[None]]
    if not x.is_cpu or torch.compiler.is_compiling():
        return [x]
    return x.split(max(PIXELS_PER_THREAD * torch.get_num_threads() // (x.shape[2] * x.shape[3]), 1))


def _can_merge(upsample: Any, stage: Any) -> bool:
    if type(upsample) is not nn.ConvTranspose2d or type(stage) is not MSCA:
        return False
    geometry = upsample.kernel_size, upsample.stride, upsample.padding, upsample.dilation, upsample.groups
    biases = upsample.bias is not None and stage.first[0].bias is None
    return geometry == ((2, 2), (2, 2), (0, 0), (1, 1), 1) and biases and is_pointwise(stage.first[0])


def _merged_decoder_stage(upsample: Any, stage: Any, x: Tensor, skip: Tensor, backend: str) -> Tensor:
    """`stage(cat([upsample(x), skip]))` with neither map built: the upsampling and the first conv are both linear."""
    x, skip, width = x.permute(0, 2, 3, 1), skip.permute(0, 2, 3, 1), upsample.out_channels
    weight = stage.first[0].weight.flatten(1)
    of_upsampled, of_skip = weight[:, :width], weight[:, width:]
    pixels, inputs = x.shape[0] * x.shape[1] * x.shape[2], x.shape[3]
    if pixels * (inputs + width) > inputs * width:  # enough to repay multiplying the two weights
        x = linear(x, F.linear(upsample.weight.flatten(2).mT, of_upsampled).flatten(1).T)
    else:
        x = F.linear((x @ upsample.weight.flatten(1)).unflatten(3, (width, 4)).mT, of_upsampled)
    x = x.reshape(*x.shape[:3], 2, -1).transpose(2, 3).reshape(*skip.shape[:3], -1)  # each pixel becomes 2x2
    x = linear(skip, of_skip, of_upsampled @ upsample.bias, "plus", x)
    del skip
    return stage.finish(x, backend).permute(0, 3, 1, 2)
