"""Drop-in PyTorch layers for crop disease and weed imagery."""

from seafec.deploy import export_onnx, predict_tiled
from seafec.explaining import explain
from seafec.layers.eeba import EEBA
from seafec.layers.mefe import MEFE
from seafec.layers.msca import MSCA
from seafec.layers.scarf import SCARF
from seafec.layers.seafec import SEAFEC
from seafec.layers.sobel import Sobel
from seafec.losses import DiceFocalLoss
from seafec.models import MSEANet
from seafec.ops.dispatch import BackendError, backend
from seafec.patching import SEAFECBlock, added_parameters, load, patch, save
from seafec.patching.maps import draw_maps

__version__ = "0.1.0"
__all__ = [
    "EEBA",
    "MEFE",
    "MSCA",
    "SCARF",
    "SEAFEC",
    "BackendError",
    "DiceFocalLoss",
    "MSEANet",
    "SEAFECBlock",
    "Sobel",
    "added_parameters",
    "backend",
    "draw_maps",
    "explain",
    "export_onnx",
    "load",
    "patch",
    "predict_tiled",
    "save",
]
