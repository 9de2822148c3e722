"""The papers' places in MMSegmentation's models, for `seafec.patch`."""

from torch import nn

from seafec.patching.registry import register_preset, register_resnet
from seafec.patching.targets import named_convs


def _atrous_convs(aspp: nn.Module) -> list[nn.Module]:
    return [conv for _, conv in named_convs(aspp) if conv.kernel_size != (1, 1)]


register_preset("aspp", "mmseg.models.decode_heads.aspp_head.ASPPModule", _atrous_convs)
register_resnet("mmseg.models.backbones.resnet")
