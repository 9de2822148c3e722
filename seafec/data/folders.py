"""Read a folder of classes, with or without train, val and test folders."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from seafec.data.images import list_images
from seafec.data.splits import Split, complete, k_folds, split

PARTS = {"train": "train(ing)?", "val": "val(id(ation|ate)?)?|dev", "test": "test(ing)?|eval(uation)?|hold ?out"}


def part_named(name: str) -> str | None:
    """Which part of a split a name such as "Valid", "training_set", "TestData" or "train2017" stands for."""
    words = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    found = [part for part, pattern in PARTS.items() if re.search(rf"\b({pattern})(set|data|images)?\b", words)]
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class ClassFolders:
    """Photos and their labels. `given` is the split that the folders make, and `left_out` the photos in no class.

    Photos with one number in `groups` are copies, and never land in two parts.
    """

    classes: list[str]
    paths: list[Path]
    labels: list[int]
    given: Split | None
    left_out: list[Path]
    groups: list[int] | None = None

    def split(self, seed: int, folds: int | None = None, fold: int | None = None) -> Split:
        """The folders' own split, with any missing part drawn from `train`. Without one, 7:2:1 or a fold."""
        if self.given is None:
            if folds:
                return k_folds(len(self.paths), seed, folds, labels=self.labels, groups=self.groups)[fold or 0]
            return split(len(self.paths), seed, labels=self.labels, groups=self.groups)
        if folds:
            raise ValueError(
                "Cross-validation would mix the train folder with the others. Name the train folder alone."
            )
        return complete(self.given, seed, labels=self.labels, groups=self.groups)

    def __str__(self) -> str:
        counts = Counter(self.labels)
        lines = [f"{len(self.paths)} photos in {len(self.classes)} classes"]
        lines += [f"{counts[label]:>7}  {name}" for label, name in enumerate(self.classes)]
        if self.given and not (self.given.val and self.given.test):
            lines.append("The one held-out folder gives the final score, and a fifth of the train folder validates.")
        if self.left_out:
            lines.append(
                f"Left out {len(self.left_out)} photos that are in no class folder, such as {self.left_out[0]}"
            )
        return "\n".join(lines)


def read_class_folders(folder: str | os.PathLike[str]) -> ClassFolders:
    """Find photos laid out as `class/`, `part/class/` or `class/part/`, perhaps inside a wrapping folder."""
    images = list_images(folder)
    if not images:
        raise ValueError(f"{folder} holds no photos.")
    folders = {path: path.parent.relative_to(folder).parts for path in images}
    while len({names[0] for names in folders.values() if names}) == 1 and any(len(n) > 1 for n in folders.values()):
        folders = {path: names[1:] for path, names in folders.items()}

    found = _parts_and_classes(folders)
    classes = sorted({name for part, name in found.values() if part == "train"})
    for path, (part, name) in found.items():
        if name not in classes:
            raise ValueError(f"The class {name!r} has {part} photos but none to train on: {path.parent}")
    if len(classes) < 2:
        raise ValueError(f"{folder} needs a folder of photos for each of at least two classes, and has {classes}.")

    parts = [part for part, _ in found.values()]
    given = Split(*([index for index, part in enumerate(parts) if part == wanted] for wanted in Split._fields))
    return ClassFolders(
        classes,
        paths=list(found),
        labels=[classes.index(name) for _, name in found.values()],
        given=given if given.val or given.test else None,
        left_out=[path for path in images if path not in found],
    )


def _parts_and_classes(folders: dict[Path, tuple[str, ...]]) -> dict[Path, tuple[str, str]]:
    for level in (0, 1):
        parts = {path: part_named(names[level]) for path, names in folders.items() if len(names) > 1}
        if "train" in parts.values():
            return {path: (part, folders[path][1 - level]) for path, part in parts.items() if part}
    found = {path: ("train", names[0]) for path, names in folders.items() if names}
    misread = sorted({name for _, name in found.values() if part_named(name)})
    if len(misread) > 1 or any(re.fullmatch("|".join(PARTS.values()), name.casefold()) for name in misread):
        raise ValueError(f"The photos in {misread} are in no class. Put them in train/CLASS, test/CLASS and so on.")
    inner = Counter(name for _, name in {names[:2] for names in folders.values() if len(names) > 1})
    if len(shared := sorted(name for name, count in inner.items() if count > 1)) > 1:
        raise ValueError(
            f"The folders {sorted({name for _, name in found.values()})} share the subfolders {shared}, so either may "
            "be the classes. Call a split's folders train, val and test, or put the photos directly in their class's."
        )
    return found
