"""What `seafec segment` writes for an image: the class map, the overlay and the cover of each class."""

import csv
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from seafec.deploy.info import NODATA, SegmenterInfo
from seafec.deploy.scene import Scene
from seafec.extras import needs

with needs("geo"):
    import rasterio
    import rasterio.warp
    from PIL import Image
    from rasterio._err import CPLE_BaseError

BLOCK = 256
OVERLAY_SIDE = 1024
EQUAL_AREA = "EPSG:6933"


def write_class_map(
    path: Path, pieces: Iterable[tuple[int, int, np.ndarray]], scene: Scene, info: SegmenterInfo
) -> None:
    """Write the pieces, each a top, a left and its classes, as a tiled GeoTIFF in the scene's place."""
    layout = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "compress": "deflate", "bigtiff": "if_safer"}
    grid = {"width": scene.width, "height": scene.height, "count": 1, "dtype": "uint8", "nodata": NODATA}
    full_disk = "The class map could not be written whole. Is the disk full?"
    checksums = {}
    try:
        with rasterio.open(path, "w", "GTiff", zlevel=1, **layout, **grid, **scene.georeference) as dataset:
            dataset.write_colormap(1, dict(enumerate(info.colours)))
            dataset.update_tags(1, **{f"CLASS_{index}": name for index, name in enumerate(info.classes)})
            for top, left, classes in pieces:
                window = (top, top + classes.shape[0]), (left, left + classes.shape[1])
                dataset.write(classes, 1, window=window)
                checksums[window] = zlib.crc32(classes.data)
        # GDAL raises nothing for the blocks that it fails to write on closing.
        with rasterio.open(path) as dataset:
            if any(zlib.crc32(dataset.read(1, window=window)) != crc for window, crc in checksums.items()):
                raise OSError(full_disk)
        # Overviews let a viewer draw a large map at once.
        if factors := [4**level for level in range(1, 8) if max(scene.height, scene.width) > 4**level * 2 * BLOCK]:
            with rasterio.open(path, "r+") as dataset:
                dataset.build_overviews(factors)
        for level in range(len(factors)):
            with rasterio.open(path, overview_level=level) as dataset:
                for _, block in dataset.block_windows(1):
                    dataset.read(1, window=block)
    except (rasterio.errors.RasterioError, CPLE_BaseError) as error:
        raise OSError(f"{full_disk} GDAL says: {error.__cause__ or error}") from error


def write_legend(path: Path, info: SegmenterInfo) -> None:
    """A GeoTIFF has no place for class names. GDAL and QGIS read them from this file beside it."""
    root = ElementTree.parse(path).getroot() if path.exists() else ElementTree.Element("PAMDataset")
    names = ElementTree.SubElement(ElementTree.SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
    for name in info.classes:
        ElementTree.SubElement(names, "Category").text = name
    ElementTree.ElementTree(root).write(path, encoding="utf-8")


class Overlay:
    """Every few pixels of the image, tinted by class. The first class, the background, is left clear."""

    def __init__(self, scene: Scene, info: SegmenterInfo) -> None:
        self.colours = np.array(info.colours, np.uint8)
        self.step = math.ceil(max(scene.height, scene.width) / (2 * OVERLAY_SIDE))
        shape = math.ceil(scene.height / self.step), math.ceil(scene.width / self.step)
        self.bands = [0, 1, 2] if info.bands >= 3 else [0, 0, 0]
        self.pixels, self.classes = np.zeros((3, *shape), info.dtype), np.zeros(shape, np.uint8)

    def add(self, top: int, left: int, pixels: np.ndarray, classes: np.ndarray) -> None:
        step = self.step
        sample = np.s_[..., -top % step :: step, -left % step :: step]
        pixels, classes = pixels[sample][self.bands], classes[sample]
        row, column = math.ceil(top / step), math.ceil(left / step)
        place = np.s_[..., row : row + classes.shape[0], column : column + classes.shape[1]]
        self.pixels[place], self.classes[place] = pixels, classes

    def save(self, path: Path) -> None:
        pixels, valid = self.pixels, self.classes != NODATA
        if pixels.dtype != np.uint8:
            low, high = np.percentile(pixels[:, valid], (1, 99)) if valid.any() else (0, 1)
            pixels = (np.where(valid, pixels, low).clip(low, high) - low) * (255 / ((high - low) or 1))
        picture = Image.merge("RGB", [Image.fromarray(band.astype(np.uint8)) for band in pixels])
        tint = Image.fromarray(self.classes)
        tint.putpalette(self.colours.tobytes())
        picture.paste(tint.convert("RGB"), mask=Image.fromarray((self.classes > 0) * np.uint8(128)))
        picture.putalpha(Image.fromarray(valid))
        picture.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE), Image.Resampling.BOX)
        picture.save(path, "PNG", compress_level=1)


class Cover(NamedTuple):
    name: str
    pixels: int
    percent: float  # of the pixels that hold data
    square_metres: float | None


def measure_cover(counts: list[int], scene: Scene, info: SegmenterInfo) -> list[Cover]:
    area, total = pixel_area(scene), max(sum(counts), 1)
    return [
        Cover(name, count, 100 * count / total, area and area * count)
        for name, count in zip(info.classes, counts, strict=True)
    ]


def pixel_area(scene: Scene) -> float | None:
    """The central pixel's square metres on the ground, which in degrees or Web Mercator its size does not tell."""
    crs, transform = scene.georeference.get("crs"), scene.georeference.get("transform")
    if not (crs and transform and (crs.is_projected or crs.is_geographic)):
        return None
    row, column = scene.height // 2, scene.width // 2
    corners = rasterio.transform.xy(transform, [row, row, row + 1], [column, column + 1, column])
    try:
        x, y = rasterio.warp.transform(crs, EQUAL_AREA, *corners)
    except CPLE_BaseError:  # coordinates that are not on Earth
        return None
    area = abs((x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0]))
    return area if math.isfinite(area) else None


def write_cover(path: Path, cover: list[Cover]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["value", "class", "pixels", "percent", "square_metres"])
        for value, (name, pixels, percent, area) in enumerate(cover):
            # A spreadsheet would run such a name as a formula.
            text = f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
            writer.writerow([value, text, pixels, f"{percent:.4f}", "" if area is None else f"{area:.4f}"])
