"""A timm backbone as MSEA-Net's encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from seafec.extras import needs


def timm_encoder(name: str, in_channels: int, pretrained: bool, options: Mapping[str, Any] | None) -> Any:
    """A module that gives a list of maps, the finest first."""
    with needs("timm"):
        import timm
    try:
        encoder: Any = timm.create_model(name, pretrained, features_only=True, in_chans=in_channels, **options or {})
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"timm cannot build {name!r} as an encoder: {error}") from error
    if len(encoder.feature_info.channels()) < 2:
        raise ValueError(f"The encoder must give at least two maps, and {name!r} gives one")
    return encoder


def encode(encoder: Any, x: Tensor) -> list[Tensor]:
    """(B, C, H, W) maps. On the CPU their channels lie last, where convolutions and the fused MSCA are fastest."""
    maps = encoder(x.contiguous(memory_format=torch.channels_last) if x.is_cpu else x)
    return [y.permute(0, 3, 1, 2) for y in maps] if getattr(encoder, "output_fmt", "") == "NHWC" else list(maps)
