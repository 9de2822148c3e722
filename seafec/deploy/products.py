"""What `seafec segment` writes for an image: the class map and the cover of each class."""

import csv
import zlib
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from seafec.data.raster import Raster
from seafec.deploy.classify import spreadsheet_text
from seafec.deploy.info import NODATA, SegmenterInfo
from seafec.extras import needs

with needs("geo"):
    import rasterio
    from rasterio._err import CPLE_BaseError

BLOCK = 256
SOURCE = "SOURCE_SHA256"  # the tag that says which image a map is of


def write_class_map(
    path: Path, pieces: Iterable[tuple[int, int, np.ndarray]], scene: Raster, info: SegmenterInfo, source: str
) -> None:
    """Write the pieces, each a top, a left and its classes, as a tiled GeoTIFF in the scene's place."""
    layout = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "compress": "deflate", "bigtiff": "if_safer"}
    grid = {"width": scene.width, "height": scene.height, "count": 1, "dtype": "uint8", "nodata": NODATA}
    full_disk = "The class map could not be written whole. Is the disk full?"
    checksums = {}
    try:
        with rasterio.open(path, "w", "GTiff", zlevel=1, **layout, **grid, **scene.georeference) as dataset:
            dataset.update_tags(**{SOURCE: source})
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


def write_cover(path: Path, counts: list[int], scene: Raster, info: SegmenterInfo) -> str:
    """Shares are of the pixels that hold data. Returns the table to print."""
    area, total, width, lines = scene.pixel_area, sum(counts), max(map(len, info.classes)), []
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["value", "class", "pixels", "percent", "square_metres"])
        for value, (name, pixels) in enumerate(zip(info.classes, counts, strict=True)):
            text = spreadsheet_text(name)
            share = 100 * pixels / max(total, 1)
            writer.writerow([value, text, pixels, f"{share:.4f}", f"{area * pixels:.4f}" if area else ""])
            lines.append(f"  {name:<{width}} {share:6.2f}%" + (f" {area * pixels:20,.2f} m2" if area else ""))
    return "\n".join(lines) if total else "  Every pixel is nodata."
