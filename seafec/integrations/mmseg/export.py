"""From a config and a checkpoint to a model for `seafec segment`."""

import copy
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner import CheckpointLoader, load_state_dict
from mmseg.registry import MODELS
from torch import Tensor, nn

from seafec.data.imagery import Imagery
from seafec.data.masks.legend import spare_colours
from seafec.deploy import SegmenterInfo, export_onnx
from seafec.integrations.mmseg.imagery import dicts_in, set_imagery, stored_imagery


class _Logits(nn.Module):
    """Takes the bands in their files' order, and gives logits that decide as the segmentor's own prediction does."""

    def __init__(self, model: nn.Module, reverse: bool) -> None:
        super().__init__()
        self.model, self.reverse = model, reverse

    def forward(self, x: Tensor) -> Tensor:
        logits, head = self.model(x.flip(1) if self.reverse else x), self.model.get_submodule("decode_head")
        if head.align_corners:
            logits = F.interpolate(logits, x.shape[2:], mode="bilinear", align_corners=True)
        return logits - math.log(head.threshold / (1 - head.threshold)) if head.out_channels == 1 else logits  # type: ignore[operator,arg-type]


def export_segmenter(config: Config, checkpoint: str | Path, path: str | Path, scale: float | None = None) -> Path:
    """Write an ONNX file with the classes, bands, normalisation, tile size and ground resolution of training.

    `scale` is the factor by which the model's images were resized, if the config does not tell.
    """
    config, stored = copy.deepcopy(config), CheckpointLoader.load_checkpoint(str(checkpoint), "cpu")
    data = stored.get("meta", {}).get("dataset_meta", {})
    if not data.get("classes"):
        raise ValueError(f"{checkpoint} does not name its classes. Give one that MMSegmentation's runner saved.")
    imagery = stored_imagery(stored["meta"]) or Imagery()
    set_imagery(config, imagery)
    init_default_scope(config.get("default_scope", "mmseg"))
    model = MODELS.build({"data_preprocessor": config.get("data_preprocessor"), **config.model})
    try:
        load_state_dict(model, stored["state_dict"], strict=True)
    except RuntimeError as error:
        raise ValueError(f"{checkpoint} was not trained with this config. {error}") from error

    pixels, bands = model.data_preprocessor, len(imagery.bands)
    crop = (model.test_cfg or {}).get("crop_size") or getattr(pixels, "size", None)
    if not crop:
        raise ValueError("The config has no crop size. Set model.test_cfg.crop_size to the side of the training crops.")
    converts = any(getattr(pixels, name, False) for name in ("channel_conversion", "_channel_conversion"))  # the fork's
    reverse = bands == 3 and not converts
    mean, std = (
        getattr(pixels, name, torch.full([bands], x)).flatten().tolist() for name, x in (("mean", 0), ("std", 1))
    )
    info = SegmenterInfo(
        data["classes"],
        data.get("palette") or spare_colours(len(data["classes"])),
        mean[::-1] if reverse else mean,
        std[::-1] if reverse else std,
        tile=min(crop),
        scale=_scale(config) if scale is None else scale,
        dtype=imagery.dtype,
        band_names=imagery.bands,
        resolution=data.get("resolution"),
    )
    example = torch.randn(1, bands, info.tile, info.tile, generator=torch.Generator().manual_seed(0))
    return export_onnx(_Logits(revert_sync_batchnorm(model), reverse), example, path, info=info)


def _scale(config: Config) -> float:
    for step in dicts_in(config.get("test_dataloader") or config.get("val_dataloader")):
        if "Rescale" in (kind := str(step.get("type"))) and not isinstance(step["ratio"], list | tuple):
            return step["ratio"]
        if "Resize" in kind or "Rescale" in kind:
            raise ValueError(f"The test pipeline has {kind}. Give --scale, the factor by which it resized your photos.")
    patches = [item["patches"] for item in dicts_in(config.get("train_dataloader")) if item.get("patches")]
    return patches[0].get("scale", 1.0) if patches else 1.0
