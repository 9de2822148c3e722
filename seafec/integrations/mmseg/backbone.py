"""MSEA-Net as an MMSegmentation backbone."""

from typing import Any

from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor

from seafec.models import MSEANet
from seafec.models.encoders import timm_encoder


@MODELS.register_module(name="MSEANet")
class MSEANetBackbone(BaseModule):
    """MSEA-Net up to its classifier: one map of 32 channels at the input's size. It takes `MSEANet`'s options.

    `FCNHead(in_channels=32, channels=32, num_convs=0, concat_input=False)` is the paper's classifier.
    """

    def __init__(
        self, in_channels: int = 3, pretrained: bool = False, init_cfg: dict | list[dict] | None = None, **options: Any
    ) -> None:
        super().__init__(init_cfg)
        if pretrained and not options.get("encoder"):
            raise ValueError("pretrained needs an encoder: the paper's has no published weights")
        self.net, self.pretrained, self.options = MSEANet(0, in_channels, **options), pretrained, options

    def init_weights(self) -> None:
        """Pretrained weights load when training starts, so that testing and export need no download."""
        if self.pretrained and not self.is_init:
            name, options = self.options["encoder"], self.options.get("encoder_options")
            self.net.encoder.load_state_dict(timm_encoder(name, self.net.in_channels, True, options).state_dict())
        super().init_weights()

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.net(image),)
