"""The papers' augmentations that MMSegmentation lacks."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS


def rescale(array: np.ndarray, ratio: float, *, labels: bool = False) -> np.ndarray:
    """Resize an (H, W) or (H, W, C) array: photos antialiased, labels by the pixel nearest each new centre."""
    size = [max(1, round(side * ratio)) for side in array.shape[:2]]
    if size == list(array.shape[:2]):
        return array
    planes = torch.from_numpy(np.ascontiguousarray(np.atleast_3d(array)))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(planes, size, mode="nearest-exact" if labels else "bilinear", antialias=not labels)
    return resized[0].permute(1, 2, 0).reshape(*size, *array.shape[2:]).contiguous().numpy()


@TRANSFORMS.register_module()
class Rescale(BaseTransform):
    """Resize by a ratio, or by one drawn from a range, whatever the photo's size.

    mmseg's `RandomResize` wants a size in pixels, which would enlarge plants differently in each camera's photos.
    """

    def __init__(self, ratio: float | Sequence[float]) -> None:
        self.low, self.high = ratio if isinstance(ratio, Sequence) else (ratio, ratio)
        if not 0 < self.low <= self.high:
            raise ValueError(f"ratio must be a positive number or a range (low, high), not {ratio}.")

    def transform(self, results: dict) -> dict:
        ratio = np.random.uniform(self.low, self.high)
        results["img"] = rescale(results["img"], ratio)
        results["img_shape"] = results["img"].shape[:2]
        for key in results.get("seg_fields", ()):
            results[key] = rescale(results[key], ratio, labels=True)
        return results


@TRANSFORMS.register_module()
class GridDistortion(BaseTransform):
    """Stretch or squeeze each row and column of a `cells` by `cells` grid by up to `limit`. The borders stay put."""

    def __init__(self, prob: float = 0.5, cells: int = 5, limit: float = 0.3) -> None:
        if cells < 1 or not 0 <= limit < 1:
            raise ValueError(f"Expected cells >= 1 and 0 <= limit < 1, got {cells} and {limit}.")
        self.prob, self.cells, self.limit = prob, cells, limit

    def _sources(self, length: int) -> np.ndarray:
        """For each pixel along one axis, where it comes from."""
        knots = np.append(0, np.random.uniform(1 - self.limit, 1 + self.limit, self.cells).cumsum())
        sources = np.interp(np.linspace(0, self.cells, length), np.arange(self.cells + 1), knots)
        return (sources / knots[-1] * (length - 1)).astype(np.float32)

    def transform(self, results: dict) -> dict:
        if np.random.rand() >= self.prob:
            return results
        height, width = results["img"].shape[:2]
        x, y = np.meshgrid(self._sources(width), self._sources(height))
        for key in "img", *results.get("seg_fields", ()):
            interpolation = cv2.INTER_LINEAR if key == "img" else cv2.INTER_NEAREST
            source = np.ascontiguousarray(results[key])
            results[key] = cv2.remap(source, x, y, interpolation, borderMode=cv2.BORDER_REPLICATE).reshape(source.shape)
        return results
