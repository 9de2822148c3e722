"""The baseline for --encoder: segmentation_models_pytorch's U-Net, as an MMSegmentation backbone."""

from typing import Any

import segmentation_models_pytorch as smp
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class EncoderUNet(BaseModule):
    """Gives 16 channels at the input's size. The arguments are those of the `MSEANet` backbone."""

    def __init__(
        self, encoder: str, in_channels: int = 3, pretrained: bool = False, encoder_options: dict | None = None
    ) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.options: dict[str, Any] = {"name": f"tu-{encoder}", "in_channels": in_channels, **(encoder_options or {})}
        self.net = smp.Unet(f"tu-{encoder}", encoder_weights=None, in_channels=in_channels)
        self.net.segmentation_head = nn.Identity()

    def init_weights(self) -> None:
        if self.pretrained:
            self.net.encoder.load_state_dict(smp.encoders.get_encoder(weights=True, **self.options).state_dict())

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.net(image),)
