"""The label that each pixel of a mask file holds, whatever the file's mode.

A label is one integer: a plain value (grey colours count as their value), a colour, or "transparent".
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np

from seafec.extras import needs

with needs("geo"):
    from PIL import Image, ImageOps

COLOUR = 1 << 24  # added to a colour's 24 bits, to keep colours apart from 16-bit values
TRANSPARENT = 1 << 25
_MOST_OPACITIES = 16  # more than a person would choose: the edges were smoothed

Rgb = tuple[int, int, int]
LabelSpec = int | str | Sequence[int]


class MaskError(ValueError):
    """The masks, their photos or the classes named for them cannot be used as they are."""


@dataclass(frozen=True)
class MaskFile:
    """A decoded mask, turned as its EXIF data says."""

    labels: np.ndarray  # (H, W)
    indices: np.ndarray | None  # (H, W), for a palette file
    damage: str | None  # why the file cannot hold exact labels


def decode(path: Path) -> MaskFile:
    try:
        with Image.open(path) as stored:
            lossy = stored.format in ("JPEG", "MPO") or stored.info.get("compression") in ("jpeg", "tiff_jpeg")
            if getattr(stored, "n_frames", 1) > 1 and not lossy:
                raise MaskError(f"{path} has several pages or frames. Save the labels as one picture.")
            if _has_16_bit_channels(stored):
                raise MaskError(f"{path} has 16 bits in each of several channels. Save it with one channel, or 8 bits.")
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise MaskError(f"{path} cannot be read as an image: {error}") from error
    damage = "is a JPEG, whose compression changes the labels" if lossy else None
    if image.mode == "L" or image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if not 0 <= values.min() <= values.max() < 1 << 16 or (image.mode == "F" and (values % 1).any()):
            raise MaskError(f"{path} holds values that are not whole numbers from 0 to 65535, so they are no labels.")
        return MaskFile(values.astype(np.int32), None, damage)

    pixels = np.asarray(image.convert("RGBA"))
    labels, alpha = _encode(pixels), pixels[..., 3]
    if alpha.min() < 255:
        labels[alpha == 0] = TRANSPARENT  # whatever colour an editor left there is invisible to the user
        if len(np.unique(alpha)) > _MOST_OPACITIES:
            damage = damage or "has soft, half-transparent edges"
            labels[alpha < alpha.max() / 2] = TRANSPARENT
    return MaskFile(labels, np.asarray(image).astype(np.int32) if image.mode == "P" else None, damage)


def _has_16_bit_channels(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of these, which would turn small class numbers into 0."""
    return image.mode in ("RGB", "RGBA", "LA") and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))


def _encode(pixels: np.ndarray) -> np.ndarray:
    """The labels of RGBA bytes, each pixel read as one word."""
    colours = (np.ascontiguousarray(pixels, np.uint8).view(">u4")[..., 0] >> 8).view(np.int32)
    blue = colours & 255
    return np.where(colours == blue * 0x010101, blue, colours | COLOUR)


def rgb(label: int) -> Rgb:
    """The colour of a label. A value is a grey, and transparent is black."""
    return (label,) * 3 if label < COLOUR else (label >> 16 & 255, label >> 8 & 255, label & 255)


def spell(label: int) -> str:
    """A label as `parse` takes it."""
    if label == TRANSPARENT:
        return "transparent"
    return str(label) if label < COLOUR else ",".join(map(str, rgb(label)))


def spell_some(labels: Iterable[int], most: int = 6) -> str:
    words = [spell(label) for label in labels]
    return "; ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def parse(spec: LabelSpec) -> list[int]:
    """The labels in `2`, `(255, 0, 0)`, `"255,0,0"`, `"#ff0000"`, `"transparent"`, or several joined: `"1+2"`."""
    text = str(spec) if isinstance(spec, str | Integral | float) else ",".join(map(str, np.ravel(spec)))
    labels = []
    for word in re.sub(r"[\s()\[\]]", "", text).lower().split("+"):
        if word == "transparent":
            labels.append(TRANSPARENT)
        elif word.isdecimal() and int(word) < 1 << 16:
            labels.append(int(word))
        elif re.fullmatch(r"#[0-9a-f]{6}", word):
            labels.append(int(_encode(np.array([*bytes.fromhex(word[1:]), 255]))))
        elif re.fullmatch(r"\d+,\d+,\d+", word) and max(bands := [int(band) for band in word.split(",")]) < 256:
            labels.append(int(_encode(np.array([*bands, 255]))))
        else:
            raise MaskError(
                f"{spec!r} is not a label. Give a value (2), a colour (255,0,0 or #ff0000) or 'transparent', "
                "and join several with '+'."
            )
    return labels


def fills_square(where: np.ndarray, side: int) -> bool:
    """Whether a boolean map has a solid square of this side, which the rim of a blurred edge has not."""
    for _ in range(side - 1):
        where = where[1:] & where[:-1]
        where = where[:, 1:] & where[:, :-1]
    return bool(where.any())
