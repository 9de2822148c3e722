"""Photos with masks or polygons, or one orthomosaic with polygons, as people save them."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import mmcv.transforms
import numpy as np
import torch
from mmengine.logging import print_log
from mmseg.datasets import BaseSegDataset, transforms
from mmseg.registry import DATASETS

from seafec.data.imagery import Imagery
from seafec.data.masks import IGNORE, Legend, MaskError, MaskSet, Pair, listed_pairs, read_masks
from seafec.data.splits import Split, split
from seafec.deploy.tiling import fill_gaps
from seafec.integrations.mmseg.transforms import rescale

# These clip to 0 to 255, or take the bands for colours.
_FOR_PHOTOS = transforms.PhotoMetricDistortion, transforms.CLAHE, transforms.AdjustGamma, transforms.RGB2Gray


@DATASETS.register_module()
class MaskFolderDataset(BaseSegDataset):
    """Checks every photo and mask before training, and reads them with `seafec.data.masks`.

    It takes `data_root`, `data_prefix=dict(img_path=..., seg_map_path=...)` and `ann_file` like any mmseg dataset,
    and does the work of every `LoadAnnotations` and `LoadImageFromFile` in the pipeline itself.

    Args:
        classes, against_rest, snap, polygons: As in `read_masks`. The classes must be named, since a folder that
            lacks one would otherwise number the others differently.
        patches: Train on a grid of patches, cut once and held in memory: `dict(size=256, min_weed=0.03,
            weeds=["weed"], scale=1.0)`. `scale` resizes the photos first. `size=None` holds them whole.
        part: "train", "val" or "test", for a mosaic: that share of its blocks, 7:2:1.
        imagery: The fields of `Imagery`, which `build_runner` fills in. By default, ordinary photos.
    """

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        against_rest: Sequence[str] | None = None,
        snap: bool = False,
        patches: Mapping[str, Any] | None = None,
        pipeline: Sequence[dict | Callable] = (),
        polygons: Mapping[str, Any] | None = None,
        part: str | None = None,
        imagery: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(classes, Mapping):
            raise MaskError(
                'Give the classes as a list, classes=["soil=0", "weed=255,0,0"]. MMEngine sorts the keys of a dict '
                "when it saves a config, which would renumber them."
            )
        if patches and kwargs.get("test_mode"):
            raise MaskError("Patches are for training. Score whole photos, with test_cfg=dict(mode='slide', ...).")
        lazy = kwargs.pop("lazy_init", False)
        super().__init__(pipeline=copy.deepcopy(list(pipeline)), lazy_init=True, **kwargs)
        self.patches, self.imagery = Patches(**patches) if patches else None, Imagery(**imagery or {})
        self._take_over_loaders()
        images, masks = self.data_prefix["img_path"], self.data_prefix["seg_map_path"]
        found = read_masks(images, masks, classes, against_rest=against_rest, snap=snap, polygons=polygons)
        if classes is None:
            raise MaskError(f"Name the classes, the background first, as in {found.entries}. {images} has {found}")
        self.found, self.legend, self.pairs = found, found.legend, self._own_pairs(found, part, Path(images).is_file())
        self._metainfo.update(classes=self.legend.names, palette=[list(colour) for colour in self.legend.colours])
        self._metainfo.update(imagery=asdict(self.imagery))
        self._metainfo.setdefault("resolution", found.resolution)
        if not lazy:
            self.full_init()

    def _own_pairs(self, found: MaskSet, part: str | None, mosaic: bool) -> Sequence[Pair]:
        if self.ann_file and not Path(self.ann_file).is_dir():  # MMEngine turns no ann_file into data_root
            return listed_pairs(found.pairs, found.images, self.ann_file)
        if part not in (Split._fields if mosaic else [None]):
            raise MaskError(f"A mosaic, and nothing else, needs part='train', 'val' or 'test'. This has {part=}.")
        if part is None:
            return found.pairs
        parts = split(len(found.pairs), 0, groups=[pair.photo.parent for pair in found.pairs])
        return [found.pairs[index] for index in getattr(parts, part)]

    def _take_over_loaders(self) -> None:
        """In the built pipeline, where neither the spelling of a step nor what wraps it matters."""
        steps = list(_steps_in(self.pipeline, set()))
        if any(getattr(step, "reduce_zero_label", False) for step in [self, *steps]):
            raise MaskError(
                "reduce_zero_label=True would drop the background and renumber the classes. Remove it. "
                "If 0 does mark unlabelled pixels, say so with classes=['ignore=0', ...]."
            )
        self.loads_masks = loads_photos = False
        for step in steps:
            if isinstance(step, mmcv.transforms.LoadAnnotations):
                step._load_seg_map, self.loads_masks = self._load_mask, True
            elif getattr(type(step), "transform", None) is mmcv.transforms.LoadImageFromFile.transform:
                if step.color_type == "color" or not self.imagery.is_photos:
                    step.transform, loads_photos = partial(self._load_photo, to_float32=step.to_float32), True
            elif isinstance(step, _FOR_PHOTOS) and not self.imagery.is_photos:
                raise MaskError(f"{type(step).__name__} is for 8-bit RGB photos, and would spoil these bands.")
        if self.patches and not loads_photos:
            raise MaskError("With patches, the pipeline must load photos with dict(type='LoadImageFromFile').")

    def _read(self, photo: str | Path) -> tuple[np.ndarray, np.ndarray]:
        """Gaps are filled as they will be in prediction."""
        pixels, valid = self.imagery.read(photo)
        if valid.any() and not valid.all():
            filled = fill_gaps(torch.from_numpy(pixels).permute(2, 0, 1), torch.from_numpy(valid.copy()))
            pixels = filled.permute(1, 2, 0).numpy()
        return pixels, valid

    def _load_photo(self, results: dict, to_float32: bool) -> dict:
        photo, valid = (results.pop("photo_patch"), True) if self.patches else self._read(results["img_path"])
        photo = photo[..., ::-1] if photo.shape[2] == 3 else photo  # BGR, as mmseg's own loader gives
        photo = np.ascontiguousarray(photo, np.float32 if to_float32 else None)
        return {**results, "img": photo, "img_shape": photo.shape[:2], "ori_shape": photo.shape[:2], "valid": valid}

    def _load_mask(self, results: dict) -> None:
        mask = results.pop("mask_patch") if self.patches else self.legend.read(results["seg_map_path"])
        results["gt_seg_map"] = np.where(results.pop("valid", True), mask, np.uint8(IGNORE))
        results["seg_fields"] = [*results["seg_fields"], "gt_seg_map"]

    def load_data_list(self) -> list[dict]:
        print_log(f"{self.data_prefix['img_path']}: {self.found}", "current", logging.INFO)
        try:
            for photo in self.found.kinds:
                self.imagery.read(photo)
        except ValueError as error:
            advice = " `python -m seafec.integrations.mmseg train` fits the model to any bands."
            raise MaskError(f"{error}{advice * (self.imagery == Imagery())}") from error
        # A loader that is hidden from us, inside a function, must fail for want of a path and not read raw colours.
        mask_key = "seg_map_path" if self.loads_masks else "mask_path_for_LoadAnnotations_in_this_pipeline"
        items = [
            {"img_path": str(photo), mask_key: str(mask), "reduce_zero_label": False, "seg_fields": []}
            for photo, mask in self.pairs
        ]
        if self.patches is None:
            return items
        items = [
            {**item, "photo_patch": photo, "mask_patch": mask}
            for item, pair in zip(items, self.pairs, strict=True)
            for photo, mask in self.patches.cut(*self._read(pair.photo), pair.mask, self.legend)
        ]
        if not items:
            raise MaskError(
                f"No patch of {self.patches.size} pixels is {self.patches.min_weed:.1%} weed. "
                "Lower that share, or cut smaller patches."
            )
        print_log(f"{len(items)} patches from {len(self.pairs)} photos", "current", logging.INFO)
        return items


def _steps_in(item: Any, seen: set[int]) -> Iterator[Any]:
    if id(item) not in seen:
        seen.add(id(item))
        if callable(item) and not isinstance(item, type):
            yield item
            item = getattr(item, "__dict__", ())
        for inner in item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ():
            yield from _steps_in(inner, seen)


@dataclass(frozen=True)
class Patches:
    """A grid that covers the photo, less the patches with too little weed."""

    size: int | None
    min_weed: float = 0.0
    weeds: Sequence[str] = ("weed",)
    scale: float = 1.0

    def cut(
        self, photo: np.ndarray, valid: np.ndarray, labels: Path, legend: Legend
    ) -> Iterator[tuple[np.ndarray, ...]]:
        photo = rescale(photo, self.scale)
        mask = rescale(np.where(valid, legend.read(labels), np.uint8(IGNORE)), self.scale, labels=True)
        weed = np.isin(mask, legend.indices_of(self.weeds) if self.min_weed else [])
        for window in product(*map(self._spans, mask.shape)):
            if weed[window].mean() >= self.min_weed and (mask[window] != IGNORE).any():
                yield photo[window].copy(), mask[window].copy()

    def _spans(self, length: int) -> list[slice]:
        """Evenly spread, so that patches overlap a little where the size does not divide the length."""
        size = min(self.size or length, length)
        return [slice(round(start), round(start) + size) for start in np.linspace(0, length - size, -(-length // size))]
