"""Find and read photos as cameras and editors save them."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from seafec.extras import needs

with needs("examples"):
    from PIL import Image, ImageOps

SUFFIXES = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
# Photos that Pillow cannot open. They are listed, so that they are refused by name and not left out in silence.
UNSUPPORTED_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".heic", ".heif", ".nef"})
SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def is_hidden(path: Path) -> bool:
    """Whether an operating system or a tool left this file or folder behind."""
    return path.name.startswith(".") or path.name in SYSTEM_FOLDERS


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """Every image in and below `folder`, in the same order on every system, without hidden and stray files."""
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder.")
    return list(_walk(folder, frozenset()))


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if is_hidden(path):
            continue
        if path.is_dir():
            yield from _walk(path, ancestors | {real})
        elif path.suffix.lower() in SUFFIXES | UNSUPPORTED_SUFFIXES:
            yield path


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    """The decoded image in its own mode (palette, 1-bit, 16-bit...), turned upright by its EXIF tag."""
    try:
        with Image.open(path) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        advice = " Convert it to JPEG or PNG." if Path(path).suffix.lower() in UNSUPPORTED_SUFFIXES else ""
        raise ValueError(f"{path} cannot be read as an image: {error}.{advice}") from error


def read_photo(path: str | os.PathLike[str]) -> np.ndarray:
    """An upright (H, W, 3) uint8 RGB array. Alpha is dropped, and 16 bits are scaled to 8."""
    image = open_image(path)
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        values = np.asarray(image)
        top = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= top):
            raise ValueError(
                f"{path} holds values from {values.min()} to {values.max()}, outside a photo's 0 to {top}. "
                "Save it with 8 or 16 bits a channel."
            )
        image = Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    elif "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))
