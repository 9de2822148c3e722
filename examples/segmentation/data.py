"""The user's photos and masks, and their split. Whole photos are split, before any patch is cut."""

import re
from argparse import Namespace
from itertools import combinations
from pathlib import Path

import numpy as np
from common.copies import copy_groups, describe_copies, join_groups
from common.sweep import Run

from seafec.data.folders import part_named
from seafec.data.imagery import Imagery
from seafec.data.masks import IGNORE, Pair, listed_pairs, read_masks
from seafec.data.splits import Split, complete, k_folds, split

WEED_NAMES = ("weed", "weeds")
RATIOS = {"deeplabv3": (60, 20, 20), "msea-net": (80, 10, 10)}


class FieldData:
    def __init__(self, args: Namespace) -> None:
        self.args, self.mosaic = args, args.images.is_file()
        area = args.area and str(args.area if args.area.name == "all" else args.area.absolute())
        self.polygons = {"cache": str(args.out.absolute() / "polygons"), "tile": round(args.image_size / args.scale)}
        self.polygons |= {"class_field": args.class_field, "area": area, "nodata": args.nodata, "block": args.block}
        places = args.images.absolute(), args.masks.absolute()
        found = read_masks(*places, args.classes, snap=args.snap, polygons=self.polygons)
        self.images, self.entries = found.images, list(found.entries)
        self.weeds: list[str] = args.weeds or [name for name in found.legend.names if name.lower() in WEED_NAMES]
        if not self.weeds:
            if args.against_rest:
                raise ValueError(f"Say which classes are weeds, with --classes or --weeds. There are {found}")
            background = int(found.pixels[:IGNORE].argmax())
            self.weeds = [name for index, name in enumerate(found.legend.names) if index != background]
        found.legend.indices_of(self.weeds)
        self.merged = self.weeds if args.against_rest else None
        self.masks = found.against_rest(self.weeds) if args.against_rest else found
        if args.against_rest:
            self.weeds = ["weed"]
        self.pairs, self.legend = self.masks.pairs, self.masks.legend
        if absent := [name for index, name in enumerate(self.legend.names) if not self.masks.pixels[index]]:
            raise ValueError(f"No mask holds the class {absent[0]!r}. There are {self.masks}")
        photos, imagery = [pair.photo for pair in self.pairs], Imagery.measure(found.kinds)
        # A mosaic's tiles are no copies, however alike its rows are.
        self.copies = copy_groups(photos, 1 if self.mosaic else args.likeness, lambda path: imagery.read(path)[0])
        pattern = "^[^/]+" if self.mosaic else args.group  # a block is a folder of tiles
        self.groups = join_groups(self.copies, self._groups(pattern)) if pattern else self.copies
        self.lists = self._list_files(args.split) if args.split else {}
        self.given = self._from_lists() if args.split else None if args.folds or pattern else self._from_folders()

    def __str__(self) -> str:
        if self.given:
            unused = len(self.pairs) - sum(map(len, self.given.values()))
            how = "as given" + (f", leaving out {unused} photos that it does not list" if unused else "")
        else:
            unit = "blocks" if self.mosaic else "groups"
            how = f"by {len(set(self.groups))} {unit}" if self.mosaic or self.args.group else "by photo"
        return f"{self.masks}\nWeeds: {', '.join(self.weeds)}. Split {how}.{describe_copies(self.copies)}"

    @property
    def files(self) -> list[Path]:
        return [*(file for pair in self.pairs for file in pair), *self.lists.values()]

    @property
    def pixel_count(self) -> int:
        return int(np.sum(self.masks.pixels))

    def name_of(self, pair: Pair) -> str:
        return pair.photo.relative_to(self.images).as_posix()

    def split(self, run: Run) -> Split:
        if run.fold is not None:
            return k_folds(len(self.pairs), run.seed, self.args.folds, groups=self.groups)[run.fold]
        if not self.given:
            return split(len(self.pairs), run.seed, RATIOS[self.args.model], groups=self.groups)
        return complete(Split(*(self.given.get(part, []) for part in Split._fields)), run.seed, groups=self.copies)

    def write_lists(self, run: Run) -> None:
        """In the form that both --split and mmseg's `ann_file` read."""
        for part, indices in self.split(run)._asdict().items():
            names = "".join(f"{self.name_of(self.pairs[index])}\n" for index in indices)
            (run.folder / f"{part}.txt").write_text(names, encoding="utf-8")

    def _groups(self, pattern: str) -> list[tuple[str, ...]]:
        try:
            matches = {name: re.search(pattern, name) for name in map(self.name_of, self.pairs)}
        except re.error as error:
            raise ValueError(f"--group {pattern} is not a regular expression: {error}.") from error
        if missed := [name for name, match in matches.items() if not match]:
            raise ValueError(f"--group {pattern} does not match {missed[0]}.")
        return [match.groups() or (match[0],) for match in matches.values() if match]

    def _list_files(self, folder: Path) -> dict[str, Path]:
        if not folder.is_dir():
            raise ValueError(f"--split {folder} is not a folder. It should hold train.txt, test.txt and maybe val.txt.")
        files = [file for file in sorted(folder.iterdir()) if file.suffix.lower() == ".txt"]
        return {
            part: file for file in sorted(files, key=lambda file: -len(file.name)) if (part := part_named(file.stem))
        }

    def _from_lists(self) -> dict[str, list[int]]:
        if "train" not in self.lists or len(self.lists) < 2:
            raise ValueError(f"--split {self.args.split} needs train.txt, and test.txt or val.txt.")
        parts = {part: set(listed_pairs(self.pairs, self.images, file)) for part, file in self.lists.items()}
        for first, second in combinations(parts, 2):
            if shared := parts[first] & parts[second]:
                raise ValueError(f"{min(shared).photo} is in both {self.lists[first]} and {self.lists[second]}.")
        return {part: [i for i, pair in enumerate(self.pairs) if pair in chosen] for part, chosen in parts.items()}

    def _from_folders(self) -> dict[str, list[int]] | None:
        parts: dict[str, list[int]] = {}
        for index, pair in enumerate(self.pairs):
            folders = self.name_of(pair).split("/")[:-1]
            parts.setdefault(next(filter(None, map(part_named, folders)), ""), []).append(index)
        if len(parts) == 1:
            return None
        if "" in parts or "train" not in parts:
            stray = f"{self.pairs[parts[''][0]].photo} is in none of them" if "" in parts else "train is missing"
            raise ValueError(f"{self.images} has folders for a split (train, val, test), but {stray}.")
        return parts
