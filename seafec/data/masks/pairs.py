"""Find each photo's mask, across different suffixes, extensions and letter case."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from seafec.data.images import SUFFIXES, list_images
from seafec.data.masks.labels import MaskError

_EXTENSIONS = sorted(suffix[1:] for suffix in SUFFIXES)
_MASK_WORDS = {"mask", "masks", "label", "labels", "annotation", "annotations", "ann", "gt", "seg", "segmentation"}
_ROLE_WORDS = {*_MASK_WORDS, *_EXTENSIONS, "image", "images", "img", "imgs", "photo", "photos", "rgb"}
LABEL_ROW = re.compile(rb"\W*[\d.]+[ \t]+[\d.-]")  # how YOLO labels start, and a README or a list does not

Words = tuple[str, ...]


class Pair(NamedTuple):
    photo: Path
    mask: Path


def pair_files(images: str | Path, masks: str | Path) -> list[Pair]:
    """Pair every picture under `images` with one under `masks`, in the order of the photos' paths.

    The two may be one folder, if the masks' names or subfolders hold a word such as "mask" or "label".
    """
    images, masks = Path(images), Path(masks)
    photos, labelled = photos_and_masks(images, masks)
    for folder, files, kind in (images, photos, "photos"), (masks, labelled, "masks"):
        if not files:
            raise MaskError(f"{folder} holds no {kind} ({', '.join(_EXTENSIONS)}).")

    # The strictest reading of the names that pairs the most files.
    flat = any(all(len(file.parts) == 1 for file in files) for files in (photos, labelled))
    by_photo, by_mask = max(zip(_readings(photos, flat), _readings(labelled, flat), strict=True), key=_count_pairs)
    problems = []
    for folder, own, other, kind in (images, by_photo, by_mask, "mask"), (masks, by_mask, by_photo, "photo"):
        for key, files in own.items():
            if key not in other:
                problems += [f"{folder / file} has no {kind}" for file in files]
            elif len(files) > 1:
                problems.append(f"{' and '.join(str(folder / file) for file in files)} match the same {kind}")
    refuse_unpaired("masks", problems)
    return sorted(Pair(images / files[0], masks / by_mask[key][0]) for key, files in by_photo.items())


def refuse_unpaired(kind: str, problems: Sequence[str]) -> None:
    if problems:
        more = [f"and {len(problems) - 10} more"] if len(problems) > 10 else []
        raise MaskError("\n  ".join([f"Photos and {kind} do not pair up by name:", *problems[:10], *more]))


def photos_and_masks(images: Path, masks: Path) -> tuple[list[Path], list[Path]]:
    """Each relative to its folder."""
    photos, labelled = _pictures(images, skip=masks), _pictures(masks, skip=images)
    if images.samefile(masks):
        labelled = [path for path in labelled if _MASK_WORDS & set(_words(str(path)))]
        photos = sorted(set(photos) - set(labelled))
    return photos, labelled


def photo_finder(photos: Sequence[Path]) -> Callable[[str, Path], list[Path]]:
    """Finds the photos that a file of labels may mean by a name. Among namesakes, the closest path wins."""
    by_stem = defaultdict(list)
    for photo in photos:
        by_stem[_folded(photo.stem)].append(photo)
    folders = {folder: set(_without_roles(_words(str(folder)))) for folder in {photo.parent for photo in photos}}
    shared = set.intersection(*folders.values()) if folders else set()

    @cache
    def folders_named_by(hints: frozenset[str]) -> set[str]:
        return {word for words in folders.values() if words - shared <= hints for word in words}

    def find(name: str, file: Path) -> list[Path]:
        named = PureWindowsPath(name)  # which takes either slash
        context = f"{file.absolute().parent} {named.parent} {'' if file.stem == named.stem else file.stem}"
        hints = frozenset(_words(context))
        misses = {path: len(folders[path.parent] - shared - hints) for path in by_stem[_folded(named.stem)]}
        fewest = min(misses.values(), default=0)
        closest = [path for path, count in misses.items() if count == fewest]
        # Labels that point to another of the folders belong to a photo that is gone from there.
        return [path for path in closest if not fewest or folders_named_by(hints) <= folders[path.parent]]

    return find


def listed_pairs(pairs: Sequence[Pair], images: str | Path, listing: str | Path) -> list[Pair]:
    """The pairs whose photos a text file names, one a line: by path under `images` or by name, extension optional."""
    by_path: dict[str, list[Pair]] = defaultdict(list)
    by_name: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        path = pair.photo.relative_to(images)
        for table, part in (by_path, path), (by_name, Path(path.name)):
            for spelling in {part.as_posix(), part.with_suffix("").as_posix()}:
                table[_folded(spelling)].append(pair)
    try:
        lines = Path(listing).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise MaskError(f"{listing} is not UTF-8 text. Save it as UTF-8.") from error
    chosen = set()
    for number, line in enumerate(lines, 1):
        if name := _folded(line.strip().strip('"').replace("\\", "/").removeprefix("./")):
            matches = by_path.get(name) or by_name.get(name, [])
            if len(matches) != 1:
                raise MaskError(f"{listing}, line {number}: {line!r} names {len(matches)} photos in {images}, not one.")
            chosen.update(matches)
    if not chosen:
        raise MaskError(f"{listing} names no photo.")
    return sorted(chosen)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _pictures(folder: Path, skip: Path) -> list[Path]:
    """Paths relative to `folder`, without hidden files and without the subfolder `skip`."""
    if not folder.is_dir():
        raise MaskError(f"{folder} is not a folder.")
    found = [path.relative_to(folder) for path in list_images(folder)]
    if folder.resolve() in skip.resolve().parents:
        inner = skip.resolve().relative_to(folder.resolve())
        return [path for path in found if not path.is_relative_to(inner)]
    return found


def _words(text: str) -> Words:
    return tuple(re.findall(r"\d+|[^\W\d_]+", _folded(text)))


def _without_roles(words: Words) -> Words:
    return tuple(word for word in words if word not in _ROLE_WORDS)


def _without_shared_ends(names: list[Words]) -> list[Words]:
    """Drop the words that start or end every name. Numbers stay: they may be all that tells two sets apart."""
    for end, rest in (-1, slice(None, -1)), (0, slice(1, None)):
        while all(len(name) > 1 and name[end] == names[0][end] and not name[end].isdecimal() for name in names):
            names = [name[rest] for name in names]
    return names


def _readings(files: Sequence[Path], flat: bool) -> Iterator[dict[object, list[Path]]]:
    """The files by key, under ever looser ideas of what the same name is. Subfolders count unless `flat`."""
    words = [_words(file.stem) for file in files]
    plain = [_without_roles(name) or name for name in words]
    stems: list[Sequence[object]] = [
        [file.stem for file in files],
        words,
        plain,
        _without_shared_ends(words),
        _without_shared_ends(plain),
    ]
    places = [() if flat else _without_roles(_words(str(file.parent))) for file in files]
    for names in stems:
        groups: dict[object, list[Path]] = {}
        for file, place, name in zip(files, places, names, strict=True):
            groups.setdefault((place, name), []).append(file)
        yield groups


def _count_pairs(readings: tuple[dict[object, list[Path]], dict[object, list[Path]]]) -> int:
    photos, masks = readings
    return len(photos.keys() & masks.keys())
