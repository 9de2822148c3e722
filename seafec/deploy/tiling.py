"""Predict an image of any size with a model that was trained on crops."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.deploy.blending import Span, best_class, blend, lay_tiles
from seafec.deploy.info import SegmenterInfo
from seafec.deploy.runtime import OnnxModel, evaluating, tensors_in

Model = Callable[[Tensor], Any] | str | os.PathLike[str]

OVERLAP = 0.25
BATCH_PIXELS = 2**17  # larger batches cost a CPU memory and gain it no speed


class TilePredictor:
    """A model with its tile size and preprocessing: an image's own pixels in, logits on the same grid out."""

    def __init__(
        self,
        model: Model,
        tile: int | None = None,
        overlap: float = OVERLAP,
        batch_size: int | None = None,
        info: SegmenterInfo | None = None,
    ) -> None:
        self.model = OnnxModel(model) if isinstance(model, str | os.PathLike) else model
        self.info = info or (self.model.info if isinstance(self.model, OnnxModel) else None)
        if tile is None:
            if self.info is None:
                raise ValueError("Give `tile`, the side of the crops that the model was trained on.")
            tile = self.info.tile
        if tile < 1:
            raise ValueError(f"The tile size must be positive, not {tile}.")
        if not 0 <= overlap < tile or (overlap > 1 and overlap % 1):
            raise ValueError(f"The overlap is a fraction below 1, or whole pixels below {tile}, not {overlap}.")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"The batch size must be positive, not {batch_size}.")

        self.tile, self.scale = tile, self.info.scale if self.info else 1.0
        self.side = max(round(tile / self.scale), 1)  # of a tile, in the image's pixels
        self.overlap = min(int(overlap * self.side if overlap < 1 else overlap / self.scale), self.side - 1)
        self.batch_size = batch_size or max(BATCH_PIXELS // max(tile, self.side) ** 2, 1)
        if isinstance(self.model, OnnxModel) and self.model.input.shape[0] == 1:
            self.batch_size = 1
        parameters = self.model.parameters() if isinstance(self.model, nn.Module) else []
        self.like = next((parameter for parameter in parameters if parameter.is_floating_point()), None)

    def lay(self, length: int) -> list[Span]:
        return lay_tiles(length, self.side, self.overlap)

    def __call__(self, tiles: Tensor, valid: Tensor | None = None) -> Tensor:
        x = tiles if tiles.is_floating_point() else tiles.float()
        if valid is not None and not valid.all():
            x = torch.stack([fill_gaps(*pair) for pair in zip(x, valid, strict=True)])
        x = resize(x, [max(round(side * self.tile / self.side), 1) for side in x.shape[2:]])
        if self.info:
            x = (x - x.new_tensor(self.info.mean)[:, None, None]) / x.new_tensor(self.info.std)[:, None, None]
        if self.like is not None:
            x = x.to(self.like)
        try:
            logits = self.run(x)
        except (RuntimeError, ValueError, AssertionError):
            # The image is smaller than a tile, and this model takes only certain sizes.
            height, width = x.shape[2:]
            if height == width == self.tile:
                raise
            logits = self.run(x[:, :, mirrored(height, self.tile)][..., mirrored(width, self.tile)])
            logits = logits[..., :height, :width]
        return resize(logits, list(tiles.shape[2:])).to(tiles.device)

    def run(self, x: Tensor) -> Tensor:
        logits = tensors_in(self.model(x))[0].float()
        if logits.ndim != 4:
            raise ValueError(f"A segmenter returns (B, classes, H, W), but this model returns {tuple(logits.shape)}.")
        if not logits.sum().isfinite():
            raise ValueError("The model returned NaN or infinity. Check the image and the weights for them.")
        if logits.shape[1] == 1:  # one class against the rest
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if self.info and logits.shape[1] != len(self.info.classes):
            raise ValueError(f"The model returns {logits.shape[1]} classes, but {len(self.info.classes)} are named.")
        return resize(logits, list(x.shape[2:]))


def predict_tiled(
    model: Model,
    image: Tensor | np.ndarray,
    tile: int | None = None,
    overlap: float = OVERLAP,
    *,
    batch_size: int | None = None,
    info: SegmenterInfo | None = None,
    logits: bool = False,
) -> Tensor:
    """The class of each pixel, `(H, W)`, from overlapping tiles whose logits are blended.

    A model that looks no further than a quarter of the overlap gives what it would on the whole image.

    Args:
        model: A module, a function or the path of an ONNX file, from `(B, C, h, w)` to logits. A module runs in
            evaluation mode on its own device.
        image: `(C, H, W)`, as the model takes it. With `info`, the raw pixels.
        tile: The side of the training crops. By default, `info`'s.
        overlap: What neighbouring tiles share: a fraction of the tile, or from 1 up, the model's pixels.
        batch_size: Tiles to a call. The default suits a CPU.
        info: How to normalise and resize the pixels. By default, what the ONNX file carries.
        logits: Return the blended logits, `(classes, H, W)`.
    """
    predictor = TilePredictor(model, tile, overlap, batch_size, info)
    check_image(image, predictor.info)

    def read(rows: slice, columns: slice) -> tuple[Tensor, None]:
        strip = image[:, rows, columns]
        return (strip if isinstance(strip, Tensor) else torch.from_numpy(np.array(strip))), None

    height, width = image.shape[1:]
    result = None
    with evaluating(predictor.model):
        for strip in blend(predictor, read, predictor.lay(height), predictor.lay(width), predictor.batch_size):
            assert strip.logits is not None
            part = strip.logits if logits else best_class(strip.logits).long()
            if result is None:
                result = part.new_empty(*part.shape[:-2], height, width)
            result[..., strip.rows, :] = part
    assert result is not None
    return result


def check_image(image: Tensor | np.ndarray, info: SegmenterInfo | None) -> None:
    shape, dtype = tuple(image.shape), str(image.dtype).removeprefix("torch.")
    if len(shape) != 3 or 0 in shape:
        raise ValueError(f"The image must be (C, H, W), not {shape}.")
    if info is None:
        if "float" not in dtype:
            raise ValueError(f"The image is {dtype}. Normalise it as in training, or pass `info` to have that done.")
    elif shape[0] != info.bands:
        raise ValueError(f"The model takes {info.bands} bands, as (C, H, W), but the image is {shape}.")
    elif dtype != info.dtype:
        raise ValueError(f"The model normalises raw {info.dtype} pixels itself, but the image is {dtype}.")


def fill_gaps(tile: Tensor, valid: Tensor) -> Tensor:
    """Cover the pixels without data with shifted copies of the rest.

    Our models normalise by their whole input, so a flat border would change the answer all over the tile.
    """
    shifts = list(valid.shape)
    while not valid.all():
        shifts = [(shift + 1) // 2 for shift in shifts]
        for axis in (-2, -1):
            tile = torch.where(valid, tile, tile.roll(shifts[axis], axis))
            valid = valid | valid.roll(shifts[axis], axis)
    return tile


def mirrored(length: int, total: int) -> Tensor:
    index = torch.arange(total) % (2 * length)
    return torch.minimum(index, 2 * length - 1 - index)


def resize(x: Tensor, size: list[int]) -> Tensor:
    if list(x.shape[2:]) == size:
        return x
    return F.interpolate(x, size, mode="bilinear", antialias=size[0] < x.shape[2] or size[1] < x.shape[3])
