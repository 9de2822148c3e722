"""SEAFEC and MSEA-Net in stock MMSegmentation. In a config:

custom_imports = dict(imports=["seafec.integrations.mmseg"])

In a script, import this package before `mmseg`.
"""

from seafec.extras import needs

with needs("mmseg"):
    from seafec.integrations.mmseg import compat  # noqa: F401

    # isort: split
    from seafec.integrations.mmseg import presets  # noqa: F401
    from seafec.integrations.mmseg.backbone import MSEANetBackbone
    from seafec.integrations.mmseg.dataset import MaskFolderDataset
    from seafec.integrations.mmseg.export import export_segmenter
    from seafec.integrations.mmseg.losses import DiceFocalLoss, ValidationLoss, WeightedCrossEntropyLoss
    from seafec.integrations.mmseg.runner import build_runner
    from seafec.integrations.mmseg.segmentor import SEAFECEncoderDecoder
    from seafec.integrations.mmseg.transforms import GridDistortion, Rescale

__all__ = [
    "DiceFocalLoss",
    "GridDistortion",
    "MSEANetBackbone",
    "MaskFolderDataset",
    "Rescale",
    "SEAFECEncoderDecoder",
    "ValidationLoss",
    "WeightedCrossEntropyLoss",
    "build_runner",
    "export_segmenter",
]
