"""MONAI's losses and tiling. MONAI 1.6 decorates two unrelated classes with a function that torch 2.16 lacks."""

from unittest.mock import patch

with patch("torch.jit.interface", lambda cls: cls, create=True):
    from monai.inferers import sliding_window_inference
    from monai.losses import DiceFocalLoss, DiceLoss

__all__ = ["DiceFocalLoss", "DiceLoss", "sliding_window_inference"]
