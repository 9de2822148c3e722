"""Check a whole folder of masks before training, and find its classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from seafec.data.masks.labels import (
    COLOUR,
    TRANSPARENT,
    LabelSpec,
    MaskError,
    decode,
    fills_square,
    spell,
    spell_some,
)
from seafec.data.masks.legend import BLUR_ADVICE, IGNORE, Classes, Legend
from seafec.data.masks.pairs import Pair, pair_files, photos_and_masks
from seafec.data.raster import open_raster

_LARGEST_INDEX = 31  # darker than any grey that someone would paint with
_NAME_THEM = "Name the classes to say what each label means."


@dataclass(frozen=True)
class MaskSet:
    """Checked pairs of photo and mask. Print it to see the classes and their shares of the pixels."""

    pairs: tuple[Pair, ...]
    legend: Legend
    pixels: np.ndarray  # (256,) counts by class index
    turned: int  # photos with an EXIF rotation
    kinds: tuple[Path, ...]  # one photo for each set of bands and pixel type
    resolution: float | None  # the median metres a pixel, if every photo is on a map
    images: Path = Path()  # the folder of the photos, or of a mosaic's tiles
    entries: Sequence[str] = ()  # the classes, as `read_masks` takes them
    notes: Sequence[str] = ()

    def against_rest(self, weeds: Sequence[str]) -> "MaskSet":
        """Two classes: "rest", and the named classes merged into "weed"."""
        weeds = [weeds] if isinstance(weeds, str) else weeds
        pixels = np.zeros_like(self.pixels)
        pixels[1], pixels[IGNORE] = self.pixels[list(set(self.legend.indices_of(weeds)))].sum(), self.pixels[IGNORE]
        pixels[0] = self.pixels.sum() - pixels.sum()
        return replace(self, legend=self.legend.against_rest(weeds), pixels=pixels)

    def __str__(self) -> str:
        rows = [*enumerate(self.legend.names), *([(IGNORE, "ignore")] if self.pixels[IGNORE] else [])]
        width = max(len(name) for _, name in rows)
        turned = f", {self.turned} of the photos turned by their EXIF data" if self.turned else ""
        lines = [f"{len(self.pairs)} photos with masks{turned}"]
        for index, name in rows:
            labels = "+".join(map(spell, self.legend.labels_of(index)))
            lines.append(f"  {index:>3}  {name:<{width}}  {self.pixels[index] / self.pixels.sum():7.2%}  {labels}")
        return "\n".join([*lines, *self.notes])


def read_masks(
    images: str | Path,
    masks: str | Path,
    classes: Classes | None = None,
    *,
    against_rest: Sequence[str] | None = None,
    snap: bool = False,
    polygons: Mapping[str, Any] | None = None,
) -> MaskSet:
    """Pair a folder of photos with a folder of masks, and check every mask.

    `masks` may also be COCO, LabelMe or YOLO polygons, or for one orthomosaic as `images`, a GIS file of them.

    Args:
        classes: Each class's colour or value, in index order: `{"soil": 0, "weed": (255, 0, 0), "ignore": 255}`,
            or `["soil=0", "weed=255,0,0", "ignore=255"]`. Left out, every label is a class, named after itself.
            For polygons, the background and then each class's labels: `["soil", "weed=dock+thistle"]`.
        against_rest: The classes to merge into "weed". All others become "rest".
        snap: Accept blurred and JPEG masks, and give each pixel the nearest named colour.
        polygons: The fields of `drawing.Options`.

    Raises:
        MaskError: With the file and the cause.
    """
    images, masks = Path(images), Path(masks)
    if images.is_file() or masks.is_file() or not photos_and_masks(images, masks)[1]:
        from seafec.data.masks import drawing  # which needs the geo extra

        if isinstance(classes, Mapping):
            classes = [f"{name}={labels}" for name, labels in classes.items()]
        draw = drawing.draw_mosaic if images.is_file() else drawing.draw_photos
        images, pairs, painter, notes = draw(images, masks, classes, drawing.Options(**polygons or {}))
        legend, entries = painter.legend, painter.entries
    elif snap and classes is None:
        raise MaskError("snap needs the classes to be named, so that it has colours to snap to.")
    else:
        legend, entries, notes = None if classes is None else Legend.named(classes, snap), [], []  # type: ignore[assignment]
        pairs = pair_files(images, masks)
    stamps = tuple((stat.st_size, stat.st_mtime_ns) for pair in pairs for stat in map(Path.stat, pair))
    found = _check(tuple(pairs), stamps, legend)
    found = replace(found, images=images, entries=entries or found.legend.entries, notes=notes)
    return found if against_rest is None else found.against_rest(against_rest)


@lru_cache(maxsize=4)
def _check(pairs: tuple[Pair, ...], stamps: object, legend: Legend | None) -> MaskSet:
    """Cached while the files' `stamps` stay the same, since every split and every run asks about the same folders."""
    survey = _Survey()
    for pair in pairs:
        survey.add(pair, find_classes=legend is None)
    legend = survey.infer() if legend is None else survey.adapt(legend)
    pixels = sum((np.bincount(legend.read(pair.mask).ravel(), minlength=256) for pair in pairs), np.zeros(256, int))
    resolution = float(np.median(survey.resolutions)) if all(survey.resolutions) else None
    return MaskSet(pairs, legend, pixels, survey.turned, tuple(survey.kinds.values()), resolution)


@dataclass
class _Survey:
    """What only the whole folder can show. Each dict keeps the first file in which its key was seen."""

    turned: int = 0
    kinds: dict[object, Path] = field(default_factory=dict)
    resolutions: list[float] = field(default_factory=list)
    labels: dict[int, Path] = field(default_factory=dict)
    entries: dict[tuple[int, int], Path] = field(default_factory=dict)  # (index, label) in palette files
    solid: set[int] = field(default_factory=set)
    together: set[frozenset[int]] = field(default_factory=set)  # the labels of one file
    clear: bool = False
    black_on_clear: bool = False

    def add(self, pair: Pair, find_classes: bool) -> None:
        mask = decode(pair.mask)
        self._check_size(pair, mask.labels.shape)
        if mask.labels.max() == TRANSPARENT:
            self.clear = True
            self.black_on_clear |= bool(mask.labels.min() == 0)
        if mask.indices is not None:
            table = np.full(256, -1)
            table[mask.indices] = mask.labels
            for index in np.flatnonzero(table >= 0).tolist():
                self.entries.setdefault((index, int(table[index])), pair.mask)
        if not find_classes:
            return
        if mask.damage:
            raise MaskError(f"{pair.mask} {mask.damage}. {BLUR_ADVICE}")
        found = np.unique(mask.labels).tolist()
        if len(found) <= IGNORE:
            self.solid |= {x for x in found if x not in self.solid and fills_square(mask.labels == x, 2)}
        if len(found) > IGNORE or len(set(found) - self.solid) > _LARGEST_INDEX:
            raise MaskError(
                f"{pair.mask} has {len(found)} colours or values, so it is blurred, or it is no mask. {BLUR_ADVICE}"
            )
        self.together.add(frozenset(found))
        for label in found:
            self.labels.setdefault(label, pair.mask)

    def _check_size(self, pair: Pair, shape: tuple[int, ...]) -> None:
        try:
            with open_raster(pair.photo) as photo:
                height, width = photo.read()[1].shape  # decoded, so that a truncated photo is found now
                self.resolutions.append(photo.resolution or 0)
        except ValueError as error:
            raise MaskError(str(error)) from error
        self.turned += photo.turned
        self.kinds.setdefault((*photo.names.values(), photo.dtype), pair.photo)
        if shape != (height, width):
            hint = ""
            if photo.swap and shape == (width, height):
                hint = " once turned by its EXIF data. The mask seems to be drawn on the photo before that turn"
            raise MaskError(
                f"The sizes differ: {pair.mask} is {shape[1]}x{shape[0]}, and {pair.photo} is {width}x{height}{hint}."
            )

    def adapt(self, legend: Legend) -> Legend:
        """Fit the user's legend to the way that these files store it."""
        if self.clear and not self.black_on_clear and TRANSPARENT not in legend.classes and 0 in legend.classes:
            legend = replace(legend, classes={**legend.classes, TRANSPARENT: legend.classes[0]})
        by_value = all(label < COLOUR or label == TRANSPARENT for label in legend.classes)
        colours_fit = all(label in legend.classes for _, label in self.entries)
        indices_fit = all(index in legend.classes for index, _ in self.entries)
        if by_value and not legend.snap and (not colours_fit or (indices_fit and self._look_alikes())):
            self._check_one_palette()
            if self._palette_is_shuffled() and len(self.entries) == 2:
                raise MaskError(
                    f"{next(iter(self.entries.values()))} has a palette in which index 0 is not the black one, so 0 "
                    f"could mean either. Name the classes by colour: {spell_some(label for _, label in self.entries)}."
                )
            return replace(legend, by_index=True)
        self._refuse_look_alikes()
        return legend

    def infer(self) -> Legend:
        """One class for each label, where that can mean only one thing."""
        self._refuse_look_alikes()
        if thin := sorted(self.labels.keys() - self.solid):
            raise MaskError(
                f"{self.labels[thin[0]]} looks blurred: {spell_some(thin)} only ever form thin rims or specks. "
                f"{BLUR_ADVICE} If they are real classes, name them."
            )
        self._refuse_mixed_encodings()
        order = sorted(self.labels, key=lambda label: -1 if label == TRANSPARENT else label)
        indices = dict(self.entries.keys())
        one_palette = len(indices) == len(self.entries) == len(order) and set(indices.values()) == set(order)
        if one_palette and not self._palette_is_shuffled():
            order = [indices[index] for index in sorted(indices)]  # one palette throughout: keep its order
            void = indices.get(IGNORE) if 1 in indices else None
        else:
            void = IGNORE if 1 in order else None  # beside class numbers, 255 marks unlabelled pixels
        classes: dict[str, LabelSpec] = {spell(label): spell(label) for label in order if label != void}
        if "0" in classes and not self.black_on_clear:
            classes.pop("transparent", None)
        if len(classes) < 2:
            raise MaskError(f"Every mask holds only {spell_some(order)}, {self.labels[order[0]]} for one.")
        if void in order:
            classes["ignore"] = spell(void)
        return self.adapt(Legend.named(classes))

    def _refuse_mixed_encodings(self) -> None:
        """Masks of 0/1 among masks of 0/255 or of colours were saved in two ways, and are not two classes."""
        small = {label for label in self.labels if 0 < label <= _LARGEST_INDEX}
        kinds = [small, {255}, {65535}, {label for label in self.labels if COLOUR <= label < TRANSPARENT}]
        kinds = [present for kind in kinds if (present := kind & self.labels.keys())]
        for i, first in enumerate(kinds):
            for second in kinds[:i]:
                if not any(found & first and found & second for found in self.together):
                    a, b = min(first), min(second)
                    raise MaskError(
                        f"{self.labels[a]} marks with {spell(a)} and {self.labels[b]} with {spell(b)}, and no mask "
                        f"has both. These may be one class saved in two ways ({spell(b)}+{spell(a)}). {_NAME_THEM}"
                    )

    def _palette_is_shuffled(self) -> bool:
        """Editors and optimisers order a palette as they like. One that numbers classes starts with the background."""
        labels = [-1 if label == TRANSPARENT else label for index, label in sorted(self.entries) if index != IGNORE]
        return bool(labels) and labels[0] > min(labels) and (min(labels) <= 0 or max(labels) < COLOUR)

    def _look_alikes(self) -> tuple[int, Path] | None:
        """A colour that several indices of one palette share."""
        seen: dict[tuple[int, Path], int] = {}
        for (index, label), path in self.entries.items():
            if seen.setdefault((label, path), index) != index and label != TRANSPARENT:
                return label, path
        return None

    def _refuse_look_alikes(self) -> None:
        if shared := self._look_alikes():
            raise MaskError(
                f"{shared[1]} gives several palette indices the colour {spell(shared[0])}. Name the classes by index."
            )

    def _check_one_palette(self) -> None:
        seen: dict[int, Path] = {}
        for (index, _), path in self.entries.items():
            if seen.setdefault(index, path) != path:
                raise MaskError(
                    f"Palette index {index} has one colour in {seen[index]} and another in {path}, so indices are "
                    "not classes here. Name the classes by colour."
                )
