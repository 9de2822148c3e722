"""Drop-in PyTorch layers for crop disease and weed imagery."""

from seafec.layers.eeba import EEBA
from seafec.layers.msca import MSCA
from seafec.layers.sobel import Sobel
from seafec.losses import DiceFocalLoss
from seafec.models import MSEANet

__all__ = ["EEBA", "MSCA", "DiceFocalLoss", "MSEANet", "Sobel"]
