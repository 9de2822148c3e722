"""Pictures of classes over their image, with a title and a legend."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from seafec.data.bands import RGB
from seafec.data.masks.legend import spare_colours
from seafec.deploy.info import NODATA, SegmenterInfo
from seafec.extras import needs

with needs("geo"):
    from PIL import Image, ImageDraw, ImageFont

SIDE = 1024


def shown_bands(names: Sequence[str]) -> list[int]:
    return [names.index(name) for name in RGB] if set(RGB) <= set(names) else [0, 1, 2] if len(names) > 2 else [0] * 3


def as_picture(pixels: np.ndarray, valid: np.ndarray) -> Image.Image:
    """Three bands `(3, H, W)` of any type. All but 8 bits are stretched to be seen."""
    if pixels.dtype != np.uint8:
        low, high = np.percentile(pixels[:, valid], (1, 99)) if valid.any() else (0, 1)
        pixels = (np.where(valid, pixels, low).clip(low, high) - low) * (255 / ((high - low) or 1))
    return Image.merge("RGB", [Image.fromarray(band.astype(np.uint8)) for band in pixels])


def tinted(picture: Image.Image, classes: np.ndarray, colours: Sequence[Sequence[int]]) -> Image.Image:
    """Class 0, the background, is left clear."""
    tint = Image.fromarray(classes)
    tint.putpalette(np.array(colours, np.uint8).tobytes())
    return Image.composite(tint.convert("RGB"), picture, Image.fromarray((classes > 0) * np.uint8(160)))


def captioned(picture: Image.Image, title: str, legend: Mapping[str, Sequence[int]]) -> Image.Image:
    """The picture, above its title and a key to each colour."""
    size = max(picture.width // 48, 14)
    font, line = ImageFont.load_default(size), size * 3 // 2
    step = round(max(map(font.getlength, legend))) + 2 * line
    width = max(picture.width, round(font.getlength(title)) + size, step)
    rows, columns = np.divmod(range(len(legend)), width // step)
    lefts, tops = size // 2 + columns * step, picture.height + 2 * size + rows * line
    page = Image.new(picture.mode, (width, tops[-1] + line), "white")
    page.paste(picture)
    pen = ImageDraw.Draw(page)
    pen.text((size // 2, picture.height + size // 3), title, "black", font)
    for (name, colour), x, y in zip(legend.items(), lefts, tops, strict=True):
        pen.rectangle((x, y, x + size, y + size), tuple(colour), "black")
        pen.text((x + line, y), name, "black", font)
    return page


class Overlay:
    """Every few pixels of an image that arrives in pieces, tinted by class."""

    def __init__(self, height: int, width: int, info: SegmenterInfo) -> None:
        self.names, self.bands = info.classes, shown_bands(info.band_names)
        self.step = math.ceil(max(height, width) / (2 * SIDE))
        shape = math.ceil(height / self.step), math.ceil(width / self.step)
        self.pixels, self.classes = np.zeros((3, *shape), info.dtype), np.zeros(shape, np.uint8)

    def add(self, top: int, left: int, pixels: np.ndarray, classes: np.ndarray) -> None:
        step = self.step
        sample = np.s_[..., -top % step :: step, -left % step :: step]
        pixels, classes = pixels[sample][self.bands], classes[sample]
        row, column = math.ceil(top / step), math.ceil(left / step)
        place = np.s_[..., row : row + classes.shape[0], column : column + classes.shape[1]]
        self.pixels[place], self.classes[place] = pixels, classes

    def save(self, path: Path, title: str) -> None:
        valid, colours = self.classes != NODATA, spare_colours(len(self.names))
        picture = tinted(as_picture(self.pixels, valid), self.classes, colours)
        picture.putalpha(Image.fromarray(valid))
        picture.thumbnail((SIDE, SIDE), Image.Resampling.BOX)
        legend = dict(zip(self.names[1:], colours[1:], strict=True))
        captioned(picture, title, legend).save(path, "PNG", compress_level=1)
