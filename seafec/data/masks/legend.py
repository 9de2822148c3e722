"""Which label in a mask file means which class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from seafec.data.masks.labels import (
    COLOUR,
    TRANSPARENT,
    LabelSpec,
    MaskError,
    MaskFile,
    Rgb,
    decode,
    fills_square,
    parse,
    rgb,
    spell,
    spell_some,
)

IGNORE = 255  # the class index of pixels that are neither trained on nor scored
BLUR_ADVICE = (
    "Export the masks as PNG without smoothing, and resize them by nearest neighbour only. "
    "Or name the classes and ask for snap, which gives each pixel the nearest of their colours."
)
_SNAP_REACH = 48  # a pixel within this of a class's colour, in every band, is plainly of that class
_WIDEST_BLUR = 7  # pixels
_UNKNOWN = -1
# None is green or brown, so that each shows on plants and on soil.
_SPARE_COLOURS = [(0, 0, 0), (0, 160, 255), (255, 0, 255), (255, 230, 0), (255, 0, 0), (130, 60, 255), (255, 255, 255)]

Classes = Mapping[str, LabelSpec] | Sequence[str]


def spare_colours(count: int) -> list[Rgb]:
    more = [(128 + i * 67 % 128, i * 151 % 128, i * 211 % 256) for i in range(len(_SPARE_COLOURS), count)]
    return [*_SPARE_COLOURS, *more][:count]


def _split_names(entries: Sequence[str]) -> dict[str, str]:
    """A name that comes twice gets both labels."""
    classes: dict[str, str] = {}
    for entry in entries.split() if isinstance(entries, str) else entries:
        name, _, spec = (part.strip() for part in str(entry).rpartition("="))
        if not name:
            raise MaskError(f"Give each class as NAME=LABEL, such as soil=0 or weed=255,0,0, not {entry!r}.")
        classes[name] = f"{classes[name]}+{spec}" if name in classes else spec
    return classes


@dataclass(frozen=True)
class Legend:
    """Class names in index order, and the class index of each label."""

    names: tuple[str, ...]
    classes: Mapping[int, int] = field(hash=False)
    snap: bool = False
    by_index: bool = False  # read palette files by their indices, not their colours

    @classmethod
    def named(cls, classes: Classes, snap: bool = False) -> "Legend":
        """From `{"soil": 0, "weed": (255, 0, 0)}` or `["soil=0", "weed=255,0,0"]`. "ignore" is not a class."""
        if not isinstance(classes, Mapping):
            classes = _split_names(classes)
        names = tuple(name for name in classes if name.lower() != "ignore")
        if not 2 <= len(names) <= IGNORE:
            raise MaskError(f"Name 2 to {IGNORE} classes, the background among them, not {len(names)}.")
        owners: dict[int, str] = {}
        for name, spec in classes.items():
            for label in parse(spec):
                if owners.setdefault(label, name) != name:
                    raise MaskError(f"{spell(label)} is given to both {owners[label]!r} and {name!r}.")
        legend = cls(names, {label: names.index(n) if n in names else IGNORE for label, n in owners.items()}, snap)
        if snap:
            legend._check_far_apart()
        return legend

    def _check_far_apart(self) -> None:
        for (a, a_class), (b, b_class) in combinations(self.classes.items(), 2):
            if a_class != b_class and np.abs(np.subtract(rgb(a), rgb(b))).max() <= _SNAP_REACH:
                raise MaskError(f"{spell(a)} and {spell(b)} are too close for snap to tell apart in a blurred mask.")

    def indices_of(self, names: Sequence[str]) -> list[int]:
        if unknown := [name for name in names if name not in self.names]:
            raise MaskError(f"There is no class {unknown[0]!r}. The classes are {', '.join(map(repr, self.names))}.")
        return [self.names.index(name) for name in names]

    def against_rest(self, weeds: Sequence[str]) -> "Legend":
        """Two classes: "rest", and the named classes merged into "weed"."""
        chosen = self.indices_of(weeds)
        if not 0 < len(set(chosen)) < len(self.names):
            raise MaskError("Weed against the rest needs some of the classes as weed, and not all.")
        merged = {label: index if index == IGNORE else int(index in chosen) for label, index in self.classes.items()}
        return replace(self, names=("rest", "weed"), classes=merged)

    def labels_of(self, index: int) -> list[int]:
        return [label for label, owner in self.classes.items() if owner == index]

    @property
    def entries(self) -> list[str]:
        """The classes as `named` takes them."""
        rows = [*enumerate(self.names), *([(IGNORE, "ignore")] if self.labels_of(IGNORE) else [])]
        return [f"{name}={'+'.join(map(spell, self.labels_of(index)))}" for index, name in rows]

    @property
    def colours(self) -> list[Rgb]:
        """A colour to draw each class in: its own in colour masks."""
        own = [self.labels_of(index)[0] for index in range(len(self.names))]
        if any(COLOUR <= label < TRANSPARENT for label in own) and len({rgb(label) for label in own}) == len(own):
            return [rgb(label) for label in own]
        return spare_colours(len(own))

    def labels_in(self, mask: MaskFile) -> np.ndarray:
        return mask.indices if self.by_index and mask.indices is not None else mask.labels

    def read(self, path: str | Path) -> np.ndarray:
        """The class index of each pixel of a mask file, as (H, W) uint8."""
        mask = decode(Path(path))
        if mask.damage and not self.snap:
            raise MaskError(f"{path} {mask.damage}. {BLUR_ADVICE}")
        labels = self.labels_in(mask)
        indices = np.full(labels.shape, _UNKNOWN, np.int16)
        for label, index in self.classes.items():
            indices[labels == label] = index
        unknown = indices == _UNKNOWN
        if unknown.any():
            if not self.snap:
                raise self._unknown(path, labels, unknown)
            indices[unknown] = self._nearest(path, labels, unknown)
        return indices.astype(np.uint8)

    def _nearest(self, path: str | Path, labels: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        found, inverse = np.unique(labels[unknown], return_inverse=True)
        offsets = np.array([rgb(x) for x in found.tolist()])[:, None] - np.array([rgb(x) for x in self.classes])
        far = np.zeros_like(unknown)
        far[unknown] = (np.abs(offsets).max(2).min(1) > _SNAP_REACH)[inverse]
        if fills_square(far, _WIDEST_BLUR):  # a region of another class, not the rim of a named one
            raise self._unknown(path, labels, far)
        return np.array(list(self.classes.values()))[(offsets**2).sum(2).argmin(1)][inverse]

    def _unknown(self, path: str | Path, labels: np.ndarray, unknown: np.ndarray) -> MaskError:
        found, counts = np.unique(labels[unknown], return_counts=True)
        commonest = found[np.argsort(-counts, kind="stable")].tolist()
        row, column = np.argwhere(labels == commonest[0])[0]
        blurred = len(found) > 2 and not self.snap and not fills_square(labels == commonest[-1], 2)
        advice = f"It looks blurred. {BLUR_ADVICE}" if blurred else "Add each to a class, or to 'ignore'."
        return MaskError(
            f"{path} has unknown colours or values: {spell_some(commonest)} (first at x={column}, y={row}). "
            f"The classes cover {spell_some(self.classes, 20)}. {advice}"
        )
