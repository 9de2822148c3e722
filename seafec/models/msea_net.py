"""MSEA-Net, a light U-Net for weeds in drone imagery."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.layers.conv_block import conv_block
from seafec.layers.eeba import EEBA
from seafec.layers.msca import MSCA
from seafec.models.encoders import encode, timm_encoder
from seafec.ops import msea_net, resample
from seafec.ops.unmodified import Checked

WIDTHS = (32, 64, 128, 256, 512)
STRIDE = 2 ** len(WIDTHS)
LIGHT_WIDTHS = (128, 64)  # of the deepest decoder stages under a timm encoder; the rest have WIDTHS[0]
MOST_DEVIATIONS = 4.0


@torch.fx.wrap
def pad_to_stride(x: Tensor, bands: int) -> Tensor:
    """Repeats the last row and column until both sides can be halved at every stage."""
    if not torch.jit.is_tracing() and (x.dim() not in (3, 4) or x.shape[-3] != bands):
        raise ValueError(f"MSEANet expects images of {bands} bands, as (B, {bands}, H, W); got {tuple(x.shape)}")
    below, right = ((side + STRIDE - 1) // STRIDE * STRIDE - side for side in x.shape[-2:])
    return F.pad(x, (0, right, 0, below), mode="replicate")


@torch.fx.wrap
def crop_like(x: Tensor, image: Tensor) -> Tensor:
    return resample.crop(x, image.shape[-2], image.shape[-1]).contiguous()


def _bounded_eeba(channels: int, **factory: Any) -> nn.Module:
    """EEBA and each MSCA square their input's scale, so one unusual feature would grow without bound in evaluation."""
    bound = nn.Hardtanh(-MOST_DEVIATIONS, MOST_DEVIATIONS)
    return nn.Sequential(nn.BatchNorm2d(channels, **factory), bound, EEBA(channels, pool=False, **factory))


class MSEANet(Checked):
    """A five-stage U-Net of MSCA blocks, with EEBA at the bottleneck.

    (B, in_channels, H, W) -> logits (B, num_classes, H, W), for any H and W. The three flags are the paper's
    ablations: a 3x3 convolution block stands in for MSCA, and a max-pool for EEBA. As in timm, `num_classes=0`
    leaves out the classifier, and gives 32 features.

    `encoder` names a timm backbone to take the place of the paper's encoder, under a lighter decoder with
    BatchNorm. `pretrained` and `encoder_options` go to `timm.create_model`.
    """

    encoder_name: str | None = None

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 3,
        *,
        encoder: str | None = None,
        pretrained: bool = False,
        encoder_options: Mapping[str, Any] | None = None,
        msca_encoder: bool = True,
        msca_decoder: bool = True,
        eeba: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_classes < 0 or in_channels < 1:
            raise ValueError(f"Expected num_classes >= 0 and in_channels >= 1; got {num_classes} and {in_channels}")
        if (pretrained or encoder_options) if encoder is None else not msca_encoder:
            raise ValueError("pretrained and encoder_options need an encoder, and msca_encoder=False needs none")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.num_classes, self.in_channels, self.encoder_name = num_classes, in_channels, encoder
        down, up = (MSCA if flag else conv_block for flag in (msca_encoder, msca_decoder))
        if encoder is None:
            self.encoder = nn.ModuleList(down(i, o, **factory) for i, o in pairwise((in_channels, *WIDTHS)))
            deepest, skips, widths = WIDTHS[-1], [*WIDTHS[::-1]], [*WIDTHS[::-1]]
            bottleneck: nn.Module = EEBA(deepest, **factory) if eeba else nn.MaxPool2d(2)
            upsample: list[nn.Module] = [
                nn.ConvTranspose2d(i, o, 2, 2, **factory) for i, o in pairwise((deepest, *widths))
            ]
        else:
            self.encoder = backbone = timm_encoder(encoder, in_channels, pretrained, encoder_options).to(**factory)
            deepest, *skips = backbone.feature_info.channels()[::-1]
            widths = [*LIGHT_WIDTHS[: len(skips) - 1], *WIDTHS[:1] * len(skips)][: len(skips)]
            bottleneck = _bounded_eeba(deepest, **factory) if eeba else nn.Identity()
            upsample = [nn.Conv2d(i, o, 1, bias=False, **factory) for i, o in pairwise((deepest, *widths))]
        self.bottleneck, self.upsample = bottleneck, nn.ModuleList(upsample)
        norm = "instance" if encoder is None else "batch"
        self.decoder = nn.ModuleList(
            up(o + skip, o, norm=norm, **factory) for o, skip in zip(widths, skips, strict=True)
        )
        self.head = nn.Conv2d(WIDTHS[0], num_classes, 1, **factory) if num_classes else nn.Identity()
        self.record_parts()

    def forward(self, image: Tensor) -> Tensor:
        x = pad_to_stride(image, self.in_channels)
        if self.encoder_name is not None:
            logits = self._decode(x) if x.dim() == 4 else self._decode(x[None])[0]
            return crop_like(logits, image)
        if (fused := msea_net.fused_net(self, x)) is not None:
            return crop_like(fused, image)
        skips: list[Tensor] = []
        for stage in self.encoder:
            x = stage(resample.max_pool(x) if skips else x)
            skips.append(x)
        x = self.bottleneck(x)
        for upsample, stage in zip(self.upsample, self.decoder, strict=True):
            x = stage(torch.cat([upsample(x), skips.pop()], -3))
        return crop_like(self.head(x), image)

    def _decode(self, padded: Tensor) -> Tensor:
        """Backbones differ in their strides and padding, so each map is resized to the next."""
        *skips, x = encode(self.encoder, padded)
        x = self.bottleneck(x)
        for narrow, stage, skip in zip(self.upsample, self.decoder, skips[::-1], strict=True):
            x = stage(torch.cat([F.interpolate(narrow(x), skip.shape[2:], mode="bilinear"), skip], 1))
        return F.interpolate(self.head(x), padded.shape[2:], mode="bilinear")

    def arguments(self) -> dict[str, Any]:
        if self.encoder_name is not None:
            raise ValueError("A net with a timm encoder is not fused as a whole, so it is never rebuilt")
        blocks = {"msca_encoder": isinstance(self.encoder[0], MSCA), "msca_decoder": isinstance(self.decoder[0], MSCA)}
        sizes = {"num_classes": self.num_classes, "in_channels": self.in_channels}
        return {**sizes, **blocks, "eeba": isinstance(self.bottleneck, EEBA)}
