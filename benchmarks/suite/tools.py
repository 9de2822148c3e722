"""The functions around the layers: `patch`, tiled prediction and the mask reader."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn

import seafec
from benchmarks.suite.race import OURS, Race, Settings, inference
from seafec.data.masks import read_masks
from tests.monai_oracle import sliding_window_inference


def patch_races(settings: Settings) -> Iterator[Race]:
    model = torchvision.models.resnet18()
    contenders = {"stock": lambda: copy.deepcopy(model), OURS: lambda: seafec.patch(copy.deepcopy(model))}
    yield Race("patch", "copy a ResNet-18, and patch the copy", "kept", "call", dict(contenders))


def tiling_races(settings: Settings) -> Iterator[Race]:
    """A model that costs almost nothing and sees one pixel, so that the tiling is what is timed and both agree."""
    model, tile = nn.Conv2d(3, 3, 1), 32 if settings.quick else 256
    for side in [70] if settings.quick else [settings.random("tiles").randint(600, 900), 3000]:
        image = torch.randn(3, side, side)
        contenders = {
            OURS: inference(lambda image: seafec.predict_tiled(model, image, tile, 0.25, logits=True), image),
            "MONAI": inference(
                lambda image: sliding_window_inference(image[None], tile, 4, model, 0.25, mode="gaussian")[0],  # type: ignore[index]
                image,
            ),
        }
        yield Race("tiled prediction", f"3x{side}x{side}", "", "call", contenders)


def mask_races(settings: Settings) -> Iterator[Race]:
    """Checking a folder of synthetic colour masks, against only decoding them and their photos."""
    count, side = (2, 64) if settings.quick else (8, 1280)
    colours = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)
    generator = np.random.default_rng(settings.seed)
    with tempfile.TemporaryDirectory() as scratch:
        photos, masks = Path(scratch, "photos"), Path(scratch, "masks")
        photos.mkdir(), masks.mkdir()  # type: ignore[func-returns-value]
        for index in range(count):
            mask = Image.fromarray(colours[generator.integers(3, size=(16, 16))]).resize(
                (side, side), Image.Resampling.NEAREST
            )
            mask.save(masks / f"{index}.png")
            mask.save(photos / f"{index}.jpg")

        def read_changed_folder() -> object:
            (masks / "0.png").touch()  # or the reader would answer from its cache
            return read_masks(photos, masks)

        contenders = {
            "stock": lambda: [Image.open(path).load() for path in Path(scratch).glob("*/*")],
            OURS: read_changed_folder,
        }
        yield Race("mask reading", f"{count} masks of {side}x{side}", "", "call", dict(contenders))
