"""A folder of photos and a folder of masks, as people save them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.logging import print_log
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from seafec.data.images import read_photo
from seafec.data.masks import IGNORE, Legend, MaskError, Pair, listed_pairs, read_masks
from seafec.integrations.mmseg.transforms import rescale


@DATASETS.register_module()
class MaskFolderDataset(BaseSegDataset):
    """Checks every photo and mask before training, and reads them with `seafec.data.masks`.

    It takes `data_root`, `data_prefix=dict(img_path=..., seg_map_path=...)` and `ann_file` like any mmseg dataset,
    and does the work of the pipeline's `LoadAnnotations` and plain `LoadImageFromFile` itself.

    Args:
        classes, against_rest, snap: As in `read_masks`. The classes must be named, since a folder that lacks one
            would otherwise number the others differently.
        patches: Train on a grid of patches, cut once and held in memory: `dict(size=256, min_weed=0.03,
            weeds=["weed"], scale=1.0)`. `scale` resizes the photos first. `size=None` holds them whole.
    """

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        against_rest: Sequence[str] | None = None,
        snap: bool = False,
        patches: Mapping[str, Any] | None = None,
        pipeline: Sequence[dict | Callable] = (),
        **kwargs: Any,
    ) -> None:
        if kwargs.get("reduce_zero_label") or any(_option(step, "reduce_zero_label") for step in pipeline):
            raise MaskError(
                "reduce_zero_label=True would drop the background and renumber the classes. Remove it. "
                "If 0 does mark unlabelled pixels, say so with classes=['ignore=0', ...]."
            )
        if isinstance(classes, Mapping):
            raise MaskError(
                'Give the classes as a list, classes=["soil=0", "weed=255,0,0"]. MMEngine sorts the keys of a dict '
                "when it saves a config, which would renumber them."
            )
        if patches and kwargs.get("test_mode"):
            raise MaskError("Patches are for training. Score whole photos, with test_cfg=dict(mode='slide', ...).")
        lazy = kwargs.pop("lazy_init", False)
        super().__init__(pipeline=[self._own_loader(step) for step in pipeline], lazy_init=True, **kwargs)
        self.patches = Patches(**patches) if patches else None
        if self.patches and self._load_photo not in self.pipeline.transforms:
            raise MaskError("With patches, the pipeline must load photos with dict(type='LoadImageFromFile') alone.")
        self.pairs, self.legend = self._read_folders(classes, against_rest, snap)
        self._metainfo.update(classes=self.legend.names, palette=[list(colour) for colour in self.legend.colours])
        if not lazy:
            self.full_init()

    def _read_folders(
        self, classes: Sequence[str] | None, against_rest: Sequence[str] | None, snap: bool
    ) -> tuple[Sequence[Pair], Legend]:
        images, masks = self.data_prefix["img_path"], self.data_prefix["seg_map_path"]
        found = read_masks(images, masks, classes, against_rest=against_rest, snap=snap)
        if classes is None:
            raise MaskError(f'Name the classes, as in classes=["soil=0", "weed=255,0,0"]. {images} has {found}')
        print_log(f"{images}: {found}", "current", logging.INFO)
        has_list = self.ann_file and not Path(self.ann_file).is_dir()  # MMEngine turns no ann_file into data_root
        return listed_pairs(found.pairs, images, self.ann_file) if has_list else found.pairs, found.legend

    def _own_loader(self, step: dict | Callable) -> dict | Callable:
        if _option(step, "type") == "LoadAnnotations":
            return self._load_mask
        return self._load_photo if step == {"type": "LoadImageFromFile"} else step

    def _load_photo(self, results: dict) -> dict:
        photo = results.pop("photo_patch") if self.patches else read_photo(results["img_path"])
        bgr = np.ascontiguousarray(photo[..., ::-1])  # the order that mmseg's own loader gives
        return {**results, "img": bgr, "img_shape": bgr.shape[:2], "ori_shape": bgr.shape[:2]}

    def _load_mask(self, results: dict) -> dict:
        mask = results.pop("mask_patch") if self.patches else self.legend.read(results["seg_map_path"])
        return {**results, "gt_seg_map": mask, "seg_fields": [*results["seg_fields"], "gt_seg_map"]}

    def load_data_list(self) -> list[dict]:
        items = [
            {"img_path": str(photo), "seg_map_path": str(mask), "reduce_zero_label": False, "seg_fields": []}
            for photo, mask in self.pairs
        ]
        if self.patches is None:
            return items
        items = [
            {**item, "photo_patch": photo, "mask_patch": mask}
            for item, pair in zip(items, self.pairs, strict=True)
            for photo, mask in self.patches.cut(pair, self.legend)
        ]
        if not items:
            raise MaskError(
                f"No patch of {self.patches.size} pixels is {self.patches.min_weed:.1%} weed. "
                "Lower that share, or cut smaller patches."
            )
        print_log(f"{len(items)} patches from {len(self.pairs)} photos", "current", logging.INFO)
        return items


def _option(step: dict | Callable, name: str) -> Any:
    return step.get(name) if isinstance(step, dict) else None


@dataclass(frozen=True)
class Patches:
    """A grid that covers the photo, less the patches with too little weed."""

    size: int | None
    min_weed: float = 0.0
    weeds: Sequence[str] = ("weed",)
    scale: float = 1.0

    def cut(self, pair: Pair, legend: Legend) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        photo = rescale(read_photo(pair.photo), self.scale)
        mask = rescale(legend.read(pair.mask), self.scale, labels=True)
        weed = np.isin(mask, legend.indices_of(self.weeds) if self.min_weed else [])
        for window in product(*map(self._spans, mask.shape)):
            if weed[window].mean() >= self.min_weed and (mask[window] != IGNORE).any():
                yield photo[window].copy(), mask[window].copy()

    def _spans(self, length: int) -> list[slice]:
        """Evenly spread, so that patches overlap a little where the size does not divide the length."""
        size = min(self.size or length, length)
        return [slice(round(start), round(start) + size) for start in np.linspace(0, length - size, -(-length // size))]
