"""Read a YOLO dataset as people have it, and lay out a clean one for Ultralytics, which writes beside its data."""

import os
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml
from common.copies import copy_groups, join_groups
from common.flags import LIKENESS
from ultralytics.data.utils import IMG_FORMATS, img2label_paths, verify_image_label
from ultralytics.utils.patches import imread

from seafec.data.images import SUFFIXES, list_files, list_images, read_photo
from seafec.data.masks.pairs import LABEL_ROW
from seafec.data.splits import Split, k_folds, keep_apart

Parts = dict[str, list["Photo"]]

PART_KEYS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"]}
# These keys of data.yaml are written anew or no longer apply. All others are passed on.
OWN_KEYS = {"path", "names", "nc", "download", "minival", *(key for keys in PART_KEYS.values() for key in keys)}


class Box(NamedTuple):
    """A class, then the centre and size as shares of the photo's sides."""

    label: int
    x: float
    y: float
    width: float
    height: float


class Photo(NamedTuple):
    image: Path
    boxes: list[Box]


@dataclass(frozen=True)
class Dataset:
    names: list[str]
    parts: Parts
    files: list[Path]
    likeness: float
    settings: dict[str, Any]

    def read(self, image: Path) -> np.ndarray:
        """The pixels `(H, W, C)` as Ultralytics trains on them."""
        flags = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}.get(
            self.settings.get("channels", 3), cv2.IMREAD_UNCHANGED
        )
        return np.atleast_3d(imread(str(image), flags))  # type: ignore[arg-type]

    @cached_property
    def photos(self) -> list[Photo]:
        return [photo for photos in self.parts.values() for photo in photos]

    @cached_property
    def copies(self) -> list[int]:
        return copy_groups([photo.image for photo in self.photos], self.likeness, self.read)

    def split(self, seed: int, folds: int | None, fold: int | None) -> Parts:
        """The dataset's own parts, or one fold of its training and validation photos."""
        train = len(self.parts["train"])
        seen = train + len(self.parts["val"])
        if folds is None or fold is None:
            given = Split([*range(train)], [*range(train, seen)], [*range(seen, len(self.photos))])
            chosen = keep_apart(given, self.copies)
            if not (chosen.train and chosen.val):
                raise ValueError(f"Every {'val' if chosen.train else 'train'} image has a copy in another split.")
        else:
            # Roboflow names the augmented copies of a photo <photo>.rf.<hash>.
            sources = [p.image.name.partition(".rf.")[0] if ".rf." in p.image.name else p.image for p in self.photos]
            chosen = k_folds(seen, seed, folds, groups=join_groups(self.copies, sources))[fold]
        return {
            part: [self.photos[index] for index in indices] for part, indices in chosen._asdict().items() if indices
        }


def read_dataset(path: Path, likeness: float = LIKENESS) -> Dataset:
    path = path / "data.yaml" if path.is_dir() else path
    try:
        # BaseLoader leaves every value as text, so that a class may be called "no" or "007".
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
        typed = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid yaml: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a YOLO data.yaml: it needs the keys train, val and names.")
    names, parts, files = _names(config, path), {}, [path]
    settings = {key: value for key, value in typed.items() if key not in OWN_KEYS}
    for part, keys in PART_KEYS.items():
        entries: Any = next((config[key] for key in keys if config.get(key) not in (None, "", "null", "~", "None")), [])
        entries = entries if isinstance(entries, list) else [entries]
        images = [image for entry in entries for image in _images(_locate(str(entry), config, path))]
        for image in images:
            _check_image(image, settings.get("channels", 3))
        if images:
            parts[part] = [Photo(image, read_boxes(image, len(names), settings.get("kpt_shape"))) for image in images]
            files += [*images, *filter(Path.exists, map(label_file, images))]
            if not any(photo.boxes for photo in parts[part]):
                raise ValueError(f"No {part} image has a box. Labels belong in files like {label_file(images[0])}.")
        elif part != "test":
            raise ValueError(f"{path} names no {part} images.")
    if orphans := _orphans([photo.image for photos in parts.values() for photo in photos]):
        raise ValueError("\n  ".join(["These labels match no photo. Rename or remove them:", *map(str, orphans)]))
    return Dataset(names, parts, files, likeness, settings)


def _names(config: dict[str, Any], path: Path) -> list[str]:
    names, count = config.get("names"), str(config.get("nc", ""))
    if not names and count.isdigit():
        names = [f"class_{index}" for index in range(int(count))]
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise ValueError(f"{path}: the classes must be numbered 0 to {len(names) - 1}, not {', '.join(names)}.")
        names = [names[str(index)] for index in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{path}: names must list the classes.")
    if count not in ("", str(len(names))):
        raise ValueError(f"{path} has {len(names)} names, but nc is {count}.")
    return names


def _locate(entry: str, config: dict[str, Any], path: Path) -> Path:
    """Exports carry a `path` from another machine, and Roboflow's begin their folders with a stray `../`."""
    entry, root = (text.replace("\\", "/") for text in (entry, str(config.get("path", ""))))
    here = path.absolute().parent
    for place in (here / root / entry.removeprefix("../"), here / root / entry, here / entry.removeprefix("../")):
        if place.exists():
            return Path(os.path.normpath(place))
    raise FileNotFoundError(f"{path} names {entry}, which is not in {here / root}.")


def _images(place: Path) -> list[Path]:
    if place.is_dir():
        return list_images(place)
    lines = place.read_text(encoding="utf-8-sig").splitlines()
    return [place.parent / line.strip().replace("\\", "/") for line in lines if line.strip()]


def _check_image(image: Path, channels: int) -> None:
    """Ultralytics would leave out what it cannot read, fill in a damaged JPEG, and drop bands or levels."""
    if image.suffix[1:].lower() not in IMG_FORMATS:
        raise ValueError(f"Ultralytics does not read {image.suffix} files: convert {image} to JPEG or PNG.")
    if channels not in (1, 3):
        if (pixels := imread(str(image), cv2.IMREAD_UNCHANGED)) is None or pixels.shape[2:] != (channels,):
            raise ValueError(f"Ultralytics does not find {channels} channels in {image}. It takes one page for each.")
    elif image.suffix.lower() in SUFFIXES:
        read_photo(image)


def label_file(image: Path) -> Path:
    (name,) = img2label_paths([str(image.absolute())])
    return shouted if (shouted := Path(name).with_suffix(".TXT")).exists() else Path(name)


def _orphans(images: list[Path]) -> list[Path]:
    """Files of labels beside those of the photos, which no photo would lead Ultralytics to."""
    folders = {image.parent: label_file(image).parent for image in images}
    owned = {label_file(image).resolve() for folder in folders for image in list_images(folder)}
    found = {file for folder in set(folders.values()) if folder.is_dir() for file in list_files(folder, {".txt"})}
    return sorted(file for file in found if file.resolve() not in owned and LABEL_ROW.match(file.read_bytes()))


def read_boxes(image: Path, classes: int, keypoints: list[int] | None = None) -> list[Box]:
    """By Ultralytics' parser: boxes, or the upright ones around oriented boxes and polygons. Keypoints are dropped."""
    labels = label_file(image)
    rows = labels.read_text(encoding="utf-8-sig", errors="replace").splitlines() if labels.exists() else []
    boxes = []
    with tempfile.TemporaryDirectory() as scratch:
        photo, file = _stage(image, Path(scratch, image.name)), Path(scratch, "labels")
        for plain in {len(row.split()) == 5 for row in rows} or {True}:  # it takes boxes and polygons only apart
            file.write_text("\n".join(row for row in rows if (len(row.split()) == 5) == plain), encoding="utf-8")
            pose = (bool(keypoints) and not plain, classes, *(keypoints or (0, 0)))
            _, found, *_, corrupt, message = verify_image_label((str(photo), str(file), "", *pose, False))
            if corrupt:
                cause = message.partition("image/label: ")[2].replace(str(photo), image.name)
                raise ValueError(f"Ultralytics cannot use {image} with {labels}: {cause}")
            boxes += [Box(int(label), *place) for label, *place in found.tolist()]
    return boxes


def lay_out(dataset: Dataset, parts: Parts, folder: Path) -> Path:
    """Link the photos and write plain labels under `folder`. Returns its data.yaml."""
    for part, photos in parts.items():
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True)
        for index, (image, boxes) in enumerate(photos):
            target = _stage(image, folder / "images" / part / f"{index:06}-{image.name}")
            label_file(target).write_text("".join(" ".join(map(str, box)) + "\n" for box in boxes), encoding="utf-8")
    config = {"path": str(folder.absolute()), **{part: f"images/{part}" for part in parts}, "names": dataset.names}
    (folder / "data.yaml").write_text(yaml.safe_dump(dataset.settings | config), encoding="utf-8")
    return folder / "data.yaml"


def _stage(image: Path, target: Path) -> Path:
    """A link, or a copy of a JPEG with bytes after its end, as many phones' have: Ultralytics saves over it."""
    content = image.read_bytes()
    if os.name == "nt" or (content.startswith(b"\xff\xd8") and not content.endswith(b"\xff\xd9")):
        target.write_bytes(content)
    else:
        target.symlink_to(image.absolute())
    return target
