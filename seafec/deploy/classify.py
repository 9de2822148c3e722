"""What a classifier's ONNX file says about itself, and `seafec classify`, which needs nothing else."""

import csv
import json
import math
import operator
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from seafec.deploy.runtime import OnnxModel

CLASSIFIER_KEY = "seafec.classifier"
FORMAT = 1
BATCH = 8


@dataclass
class ClassifierInfo:
    """How to feed a classifier and read its answer. It takes RGB as `(pixels - mean) / std`, and returns logits.

    Args:
        classes: The names, in the order of the logits.
        mean, std: For red, green and blue, on a scale of 0 to 255.
        size: The side of the model's square input.
        resize: The length that a photo's shorter side gets before its centre is cropped to `size`, as in timm and
            torchvision. None squeezes the whole photo into the square.
        interpolation: Pillow's `"bilinear"`, `"bicubic"` or `"lanczos"`.
    """

    classes: Sequence[str]
    mean: Sequence[float]
    std: Sequence[float]
    size: int
    resize: int | None = None
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        self.classes, self.size = tuple(map(str, self.classes)), operator.index(self.size)
        self.mean, self.std = tuple(map(float, self.mean)), tuple(map(float, self.std))
        self.resize = None if self.resize is None else operator.index(self.resize)
        if not (len(self.mean) == len(self.std) == 3 and all(map(math.isfinite, self.mean + self.std))):
            raise ValueError(f"mean and std need three finite values each, not {self.mean} and {self.std}.")
        if min(self.std) < 1:  # timm's and torchvision's are for pixels from 0 to 1
            raise ValueError(f"mean and std are on a scale of 0 to 255, but std is {self.std}. Multiply both by 255.")
        if self.resize is not None and self.resize < self.size:
            raise ValueError(f"A side of resize={self.resize} cannot be cropped to size={self.size}.")
        if self.interpolation not in ("bilinear", "bicubic", "lanczos"):
            raise ValueError(f"interpolation must be bilinear, bicubic or lanczos, not {self.interpolation!r}.")

    def check(self, example: Tensor, outputs: list[Tensor]) -> None:
        if example.shape[1:] != (3, self.size, self.size):
            raise ValueError(f"info is for RGB at {self.size} pixels, but the example is {tuple(example.shape)}.")
        if len(self.classes) < 2 or outputs[0].shape != (len(example), len(self.classes)):
            raise ValueError(
                f"info names {len(self.classes)} classes, and the model returns {tuple(outputs[0].shape)}. "
                "It must return one logit for each of two or more."
            )

    def prepare(self, photo: np.ndarray) -> Tensor:
        """The model's (3, size, size) input for an (H, W, 3) uint8 photo."""
        from PIL import Image

        sides = photo.shape[1::-1]
        width, height = (self.size if self.resize is None else self.resize * side // min(sides) for side in sides)
        image = Image.fromarray(photo).resize((width, height), Image.Resampling[self.interpolation.upper()])
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        pixels = np.asarray(image)[top : top + self.size, left : left + self.size]
        mean, std = np.array([self.mean, self.std], np.float32)
        return torch.from_numpy((pixels - mean) / std).permute(2, 0, 1)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def of(cls, model: OnnxModel) -> "ClassifierInfo":
        stored = model.session.get_modelmeta().custom_metadata_map.get(CLASSIFIER_KEY)
        if stored is None:
            raise ValueError(
                "The model has no metadata with a classifier's classes and preprocessing. "
                "Write it with examples/classify.py, or with seafec.export_onnx(..., info=ClassifierInfo(...))."
            )
        fields = json.loads(stored)
        if fields.pop("format") > FORMAT:
            raise ValueError("This model was exported by a later release of seafec. Upgrade to run it.")
        return cls(**fields)


def classify_files(model_path: Path, places: Sequence[Path], top: int, out: Path | None) -> list[str]:
    """Write a CSV row for each photo, and return the fault of each unreadable one, whose row has no classes."""
    from seafec.data.images import list_images, read_photo

    model = OnnxModel(model_path)
    info = ClassifierInfo.of(model)
    if top < 1:
        raise ValueError(f"--top must be at least 1, not {top}.")
    if out and (out.suffix.lower() != ".csv" or out.is_dir()):  # so it is never a photo or the model
        raise ValueError(f"--out must name a .csv file, not {out}.")
    photos = []
    for place in places:
        if not (found := [place] if place.is_file() else list_images(place) if place.is_dir() else []):
            raise ValueError(f"{place} holds no photos." if place.exists() else f"There is no file or folder {place}.")
        photos += found
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)

    def read(path: Path) -> Tensor | None:
        try:
            return info.prepare(read_photo(path))
        except (ValueError, OSError) as error:  # one bad photo should not stop the rest
            faults.append(str(error))
            return None

    faults: list[str] = []
    top, step = min(top, len(info.classes)), BATCH if isinstance(model.input.shape[0], str) else 1
    rows = [["photo", *(f"{column}_{rank + 1}" for rank in range(top) for column in ("class", "probability"))]]
    with ThreadPoolExecutor(min(torch.get_num_threads(), BATCH)) as pool:
        for paths in (photos[start : start + step] for start in range(0, len(photos), step)):
            inputs = list(pool.map(read, paths))
            good = [x for x in inputs if x is not None]
            answers = iter(model(torch.stack(good))[0].softmax(1) if good else ())
            for path, x in zip(paths, inputs, strict=True):
                cells = [""] * 2 * top
                if x is not None:
                    best = next(answers).topk(top)
                    cells[::2] = [spreadsheet_text(info.classes[index]) for index in best.indices]
                    cells[1::2] = [f"{probability:.6f}" for probability in best.values]
                rows.append([spreadsheet_text(str(path)), *cells])
    with out.open("w", encoding="utf-8", errors="surrogateescape") if out else nullcontext(sys.stdout) as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    return faults


def spreadsheet_text(name: str) -> str:
    """A spreadsheet would run some names as formulas."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
