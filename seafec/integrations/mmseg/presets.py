"""The papers' places in MMSegmentation's models, for `seafec.patch`."""

from torch import nn

from seafec.patching.registry import register_preset
from seafec.patching.targets import named_convs

_RESNET = "mmseg.models.backbones.resnet"


def _atrous_convs(aspp: nn.Module) -> list[nn.Module]:
    return [conv for _, conv in named_convs(aspp) if conv.kernel_size != (1, 1)]


register_preset("aspp", "mmseg.models.decode_heads.aspp_head.ASPPModule", _atrous_convs)
register_preset("blocks", f"{_RESNET}.BasicBlock", lambda block: [block.get_submodule("conv1")])
for _preset in "blocks", "bottlenecks":
    register_preset(_preset, f"{_RESNET}.Bottleneck", lambda block: [block.get_submodule("conv2")])
