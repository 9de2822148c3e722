"""Find and read photos as cameras and editors save them."""

import os
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np

from seafec.data.bands import RGB, match_bands, spell_bands
from seafec.data.raster import UNREADABLE_SUFFIXES, Raster, open_raster

_READABLE = "bmp gif img j2k jfif jp2 jpe jpeg jpg mpo pgm png pnm ppm tga tif tiff webp"
SUFFIXES = frozenset(f".{name}" for name in _READABLE.split())
SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def is_hidden(path: Path) -> bool:
    """Whether an operating system or a tool left this file or folder behind."""
    return path.name.startswith(".") or path.name in SYSTEM_FOLDERS


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """Every image in and below `folder`, in the same order on every system, without hidden and stray files."""
    return list_files(folder, SUFFIXES | UNREADABLE_SUFFIXES)  # so that the latter are refused by name


def list_files(folder: str | os.PathLike[str], suffixes: Container[str]) -> list[Path]:
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"{folder} is not a folder.")
    return [path for path in _walk(Path(folder), frozenset()) if path.suffix.lower() in suffixes]


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if is_hidden(path):
            continue
        if path.is_dir():
            yield from _walk(path, ancestors | {real})
        else:
            yield path


def read_photo(path: str | os.PathLike[str]) -> np.ndarray:
    """An upright (H, W, 3) uint8 RGB array. Alpha is dropped, grey is repeated, and other depths are scaled to 8 bits.

    Raises:
        ValueError: If the file is damaged, or if that would lose bands or most of its levels.
    """
    with open_raster(path) as raster:
        return as_photo(raster)[0]


def as_photo(raster: Raster) -> tuple[np.ndarray, np.ndarray]:
    """What `read_photo` returns, and which of its pixels hold data."""
    names = list(raster.names.values())
    if len(names) > 1:
        if match_bands(names, [""] * 3) is None:
            raise ValueError(f"{raster.path} has {spell_bands(names)}, and only grey or RGB photos can be used here.")
        raster.choose(RGB if any(names) else names, raster.dtype)
    pixels, valid = raster.read()
    bits = raster.palette is None and raster.dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS")
    top = 1 if pixels.dtype.kind == "f" else 2 ** int(bits or min(8 * pixels.itemsize, 16)) - 1
    if top != 255 or pixels.dtype != np.uint8:
        pixels = np.where(valid, pixels, 0)
        low, high = pixels.min(), pixels.max()
        if low < 0 or high > top or 0 < high < top / 16:
            raise ValueError(
                f"{raster.path} holds values from {low} to {high}, which do not suit a photo's range of 0 to {top}. "
                "Scale it to 8 bits (gdal_translate -ot Byte -scale LOW HIGH)."
            )
        pixels = np.rint(pixels * np.float32(255 / top)).astype(np.uint8)
    pixels = pixels.transpose(1, 2, 0)
    return np.ascontiguousarray(pixels if len(names) > 1 else pixels.repeat(3, 2)), valid
