"""What a segmenter's ONNX file says about itself, so that nothing from training is typed twice."""

import json
import math
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from seafec.data.bands import band_name

METADATA_KEY = "seafec"
FORMAT = 2
NODATA = 255  # in class maps, where 0 is a class


@dataclass
class SegmenterInfo:
    """How to feed a segmenter and read its answer.

    The model takes `(pixels - mean) / std`, with the bands in the image's order (RGB for photos), and returns
    logits, one channel a class. With two classes it may return the second one's logit alone.

    Args:
        classes: The names, in the order of the channels.
        colours: Red, green and blue from 0 to 255, for each class.
        mean: One value a band, in the image's own units (0 to 255 for `uint8`).
        std: Likewise.
        tile: The side of the training crops, in the model's pixels.
        scale: The factor by which the photos were resized before cropping: 0.5 halves each side.
        dtype: The type of the training images' pixels.
        band_names: What each band is, such as "red" or "nir", so that they are found in any order.
        resolution: The training images' metres a pixel on the ground, before `scale`.
    """

    classes: Sequence[str]
    colours: Sequence[Sequence[int]]
    mean: Sequence[float]
    std: Sequence[float]
    tile: int
    scale: float = 1.0
    dtype: str = "uint8"
    band_names: Sequence[str] = ()
    resolution: float | None = None

    def __post_init__(self) -> None:
        # Arrays and tensors become plain values, which compare and serialise.
        self.classes = tuple(map(str, self.classes))
        self.colours = tuple(tuple(map(operator.index, colour)) for colour in self.colours)
        self.mean, self.std = tuple(map(float, self.mean)), tuple(map(float, self.std))
        self.tile, self.scale, self.dtype = operator.index(self.tile), float(self.scale), np.dtype(self.dtype).name
        self.band_names = tuple(map(band_name, self.band_names)) or ("",) * self.bands
        self.resolution = None if self.resolution is None else float(self.resolution)

        if not 2 <= len(self.classes) <= NODATA:
            raise ValueError(f"A class map holds 2 to {NODATA} classes, background included, not {len(self.classes)}.")
        if len(self.colours) != len(self.classes):
            raise ValueError(f"There are {len(self.classes)} classes but {len(self.colours)} colours.")
        if any(len(colour) != 3 or not 0 <= min(colour) <= max(colour) <= 255 for colour in self.colours):
            raise ValueError(f"Each colour is three values from 0 to 255, unlike {self.colours}.")
        if not self.mean or len(self.mean) != len(self.std) or not all(map(math.isfinite, self.mean)):
            raise ValueError(f"mean and std need one finite value for each band, not {self.mean} and {self.std}.")
        if len(self.band_names) != self.bands:
            raise ValueError(f"There are {self.bands} bands but {len(self.band_names)} names for them.")
        for name in "std", "tile", "scale", "resolution":
            if not all(value is None or 0 < value < math.inf for value in np.ravel(getattr(self, name))):
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")

    @property
    def bands(self) -> int:
        return len(self.mean)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "SegmenterInfo":
        fields = json.loads(text)
        if fields.pop("format") > FORMAT:
            raise ValueError("This model was exported by a later release of seafec. Upgrade to run it.")
        return cls(**fields)
