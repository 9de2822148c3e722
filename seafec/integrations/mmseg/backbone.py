"""MSEA-Net as an MMSegmentation backbone."""

from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor

from seafec.models import MSEANet


@MODELS.register_module(name="MSEANet")
class MSEANetBackbone(BaseModule):
    """MSEA-Net up to its classifier: one map of 32 channels at the input's size.

    `FCNHead(in_channels=32, channels=32, num_convs=0, concat_input=False)` is the paper's classifier.
    """

    def __init__(
        self,
        in_channels: int = 3,
        msca_encoder: bool = True,
        msca_decoder: bool = True,
        eeba: bool = True,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.net = MSEANet(0, in_channels, msca_encoder=msca_encoder, msca_decoder=msca_decoder, eeba=eeba)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.net(image),)
