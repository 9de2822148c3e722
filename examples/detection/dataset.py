"""Read a YOLO dataset as people have it, and lay out a clean one for Ultralytics, which writes beside its data."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from common.copies import copy_groups, join_groups
from common.flags import LIKENESS
from PIL import Image
from ultralytics.data.utils import IMG_FORMATS

from seafec.data.images import list_images
from seafec.data.splits import Split, k_folds, keep_apart

Parts = dict[str, list["Photo"]]

PART_KEYS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"]}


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

    @cached_property
    def photos(self) -> list[Photo]:
        return [photo for photos in self.parts.values() for photo in photos]

    @cached_property
    def copies(self) -> list[int]:
        return copy_groups([photo.image for photo in self.photos], self.likeness)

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
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid yaml: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a YOLO data.yaml: it needs the keys train, val and names.")
    names, parts, files = _names(config, path), {}, [path]
    for part, keys in PART_KEYS.items():
        entries: Any = next((config[key] for key in keys if config.get(key) not in (None, "", "null", "~", "None")), [])
        entries = entries if isinstance(entries, list) else [entries]
        images = [image for entry in entries for image in _images(_locate(str(entry), config, path))]
        for image in images:
            _check_image(image)
        if images:
            parts[part] = [Photo(image, read_boxes(label_file(image), len(names))) for image in images]
            files += [*images, *filter(Path.exists, map(label_file, images))]
            if not any(photo.boxes for photo in parts[part]):
                raise ValueError(f"No {part} image has a box. Labels belong in files like {label_file(images[0])}.")
        elif part != "test":
            raise ValueError(f"{path} names no {part} images.")
    return Dataset(names, parts, files, likeness)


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


def _check_image(image: Path) -> None:
    """Ultralytics would leave out what it cannot read, and score the rest."""
    if image.suffix[1:].lower() not in IMG_FORMATS:
        raise ValueError(f"Ultralytics does not read {image.suffix} files: convert {image} to JPEG or PNG.")
    try:
        with Image.open(image) as opened:
            opened.verify()
    except (OSError, SyntaxError, ImportError) as error:  # Ultralytics makes Pillow try a HEIF plug-in
        raise ValueError(f"{image} is missing, or is not an image that can be read.") from error


def label_file(image: Path) -> Path:
    """As in Ultralytics: the last folder called images becomes labels, and without one it lies beside the image."""
    folder = "/labels/".join(f"{image.parent.as_posix()}/".rsplit("/images/", 1))
    shouted = Path(folder, image.stem + ".TXT")
    return shouted if shouted.exists() else shouted.with_suffix(".txt")


def read_boxes(path: Path, classes: int) -> list[Box]:
    """An image without a label file shows no object."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.exists() else []
    boxes = []
    for number, line in enumerate(lines, 1):
        try:
            boxes += [_box(line, classes)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}.") from error
    return boxes


def _box(line: str, classes: int) -> Box:
    """A box as it is, or the upright box around an oriented one or a polygon."""
    label, *values = map(float, line.split())
    if label not in range(classes):
        raise ValueError(f"the class is {label:g}, but data.yaml has classes 0 to {classes - 1}")
    if len(values) == 4:
        x, y, width, height = values
        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        xs, ys = values[::2], values[1::2]
    else:
        raise ValueError(f"expected a class, then x y width height or corner points, but got {len(values) + 1} fields")
    slack = 0.01 if len(values) == 4 else 0.5  # the corner of a turned box may lie well outside the photo
    if not all(-slack <= value <= 1 + slack for value in values):
        raise ValueError("coordinates must be shares of the image's sides, from 0 to 1, not pixels")
    left, right, top, bottom = (min(max(edge, 0), 1) for edge in (min(xs), max(xs), min(ys), max(ys)))
    return Box(int(label), (left + right) / 2, (top + bottom) / 2, right - left, bottom - top)


def lay_out(names: list[str], parts: Parts, folder: Path) -> Path:
    """Link the photos and write plain labels under `folder`. Returns its data.yaml."""
    for part, photos in parts.items():
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True)
        for index, (image, boxes) in enumerate(photos):
            target = folder / "images" / part / f"{index:06}-{image.name}"
            if os.name == "nt" or _would_be_rewritten(image):
                shutil.copyfile(image, target)
            else:
                target.symlink_to(image.absolute())
            label_file(target).write_text("".join(" ".join(map(str, box)) + "\n" for box in boxes), encoding="utf-8")
    config = {"path": str(folder.absolute()), **{part: f"images/{part}" for part in parts}, "names": names}
    (folder / "data.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return folder / "data.yaml"


def _would_be_rewritten(image: Path) -> bool:
    """Ultralytics saves over any JPEG that has bytes after its end, as many phones' do."""
    content = image.read_bytes()
    return content.startswith(b"\xff\xd8") and not content.endswith(b"\xff\xd9")
