"""Putting the layers into existing models, and storing the result."""

from seafec.patching.block import SEAFECBlock
from seafec.patching.checkpoint import load, save
from seafec.patching.patch import LAYERS, added_parameters, build_layer, patch
from seafec.patching.registry import register_finisher, register_preset
from seafec.patching.report import PatchReport

__all__ = [
    "LAYERS",
    "PatchReport",
    "SEAFECBlock",
    "added_parameters",
    "build_layer",
    "load",
    "patch",
    "register_finisher",
    "register_preset",
    "save",
]
