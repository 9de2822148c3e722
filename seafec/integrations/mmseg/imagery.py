"""Fit a config's input layer and normalisation to the bands of its data."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from mmengine.config import Config
from mmengine.runner import CheckpointLoader, find_latest_checkpoint
from mmseg.models import SegDataPreProcessor
from mmseg.registry import DATASETS, MODELS
from torch import Tensor, nn

from seafec.data.bands import RGB
from seafec.data.imagery import Imagery


@MODELS.register_module()
class BandsDataPreProcessor(SegDataPreProcessor):
    """The fork's own takes the statistics of one or three bands only."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], **kwargs: Any) -> None:
        super().__init__(mean=[0.0], std=[1.0], **kwargs)
        self.mean, self.std = torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)


def dicts_in(config: object) -> Iterator[dict]:
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    for item in config if isinstance(config, list | tuple) else ():
        yield from dicts_in(item)


def _datasets(config: Config, *parts: str) -> list[dict]:
    loaders = [config.get(f"{part}_dataloader") for part in parts or ("train", "val", "test")]
    return [item for item in dicts_in(loaders) if "MaskFolderDataset" in str(item.get("type"))]


def stored_imagery(meta: dict[str, Any]) -> Imagery | None:
    """What a checkpoint was trained on. Before checkpoints said so, our dataset read everything as photos."""
    if "imagery" in meta.get("dataset_meta", {}):
        return Imagery(**meta["dataset_meta"]["imagery"])
    return Imagery() if "MaskFolderDataset" in meta.get("cfg", "") else None


def find_imagery(config: Config) -> Imagery | None:
    """The config's own, or else that of the checkpoint that it starts from, or else the training split's."""
    if not (datasets := _datasets(config)):
        return None
    if given := datasets[0].get("imagery"):
        return Imagery(**given)
    checkpoint = config.get("load_from") or (config.get("resume") and find_latest_checkpoint(config.work_dir))
    if checkpoint and (stored := stored_imagery(CheckpointLoader.load_checkpoint(checkpoint, "cpu").get("meta", {}))):
        return stored
    if not (training := _datasets(config, "train")):
        return None
    unread = [DATASETS.build({**item, "pipeline": [], "patches": None, "lazy_init": True}) for item in training]
    return Imagery.measure([pair.photo for dataset in unread for pair in dataset.pairs])


def set_imagery(config: Config, imagery: Imagery) -> None:
    for dataset in _datasets(config):
        dataset["imagery"] = asdict(imagery)
    if not imagery.is_photos:
        config.model.backbone["in_channels"] = len(imagery.bands)
    if imagery.mean:
        settings = dict(config.model.get("data_preprocessor") or config.get("data_preprocessor") or {})
        if "SegDataPreProcessor" in str(settings.get("type", "SegDataPreProcessor")):
            settings["type"] = "BandsDataPreProcessor"
        # The dataset gives three bands in reverse, as mmseg's loader does.
        settings.update(mean=imagery.mean, std=imagery.std, bgr_to_rgb=True, rgb_to_bgr=False)
        config.model["data_preprocessor"] = settings


def adapt_rgb_weights(backbone: nn.Module, bands: Sequence[str]) -> None:
    """Let pretrained RGB filters load into the first conv. MMEngine would leave it random, under pretrained layers."""
    first = next(module for module in backbone.modules() if isinstance(module, nn.Conv2d))
    if first.in_channels == len(bands) != 3:
        first.register_load_state_dict_pre_hook(partial(_spread_filters, bands))


def _spread_filters(bands: Sequence[str], conv: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Each colour keeps its filters and other bands get their mean, scaled so that the response keeps its size."""
    if (weight := state.get(f"{prefix}weight")) is not None and weight.shape[1] == 3:
        filters = [weight[:, RGB.index(band)] if band in RGB else weight.mean(1) for band in bands]
        state[f"{prefix}weight"] = torch.stack(filters, 1) * (3 / len(bands))
