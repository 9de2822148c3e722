"""From a class map to the cells of a grid that need spraying, in bounded memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from seafec.data.raster import Raster
from seafec.deploy.info import NODATA
from seafec.extras import needs

with needs("geo"):
    import pyogrio
    import rasterio.warp
    import scipy.ndimage
    import shapely

WGS84 = "EPSG:4326"
BLOCK = 2048  # pixels a side at a time
CHUNK = 50_000  # cells at a time
MOST_CELLS = 15_000_000  # what a shapefile's 2 GB hold
_TOUCH = 1e-6  # of a cell: a plant that ends on a cell's edge is not in that cell


@dataclass(frozen=True)
class Spray:
    """A cell is sprayed if a patch of the classes comes within `buffer` of it. Lengths are metres on the ground.

    A patch is a set of touching pixels. It is left alone if its width and height are both under `min_patch`.
    """

    classes: Sequence[int]
    cell: float = 1.0
    buffer: float = 0.0
    min_patch: float = 0.0

    def grid(self, raster: Raster) -> tuple[int, int]:
        """The rows and columns of cells, which start at the image's corner and follow its axes."""
        if raster.pixel_size is None:
            raise ValueError(f"{raster.path} is not georeferenced, so it cannot give a spray map.")
        if not max(raster.pixel_size) <= self.cell * (1 + _TOUCH) < math.inf:
            raise ValueError(f"--cell must be at least a pixel of {raster.path}, {max(raster.pixel_size):.4g} m.")
        limits = ("buffer", self.buffer, 50 * self.cell), ("min-patch", self.min_patch, BLOCK * min(raster.pixel_size))
        for flag, value, most in limits:
            if not 0 <= value <= most:
                raise ValueError(f"--{flag} must be from 0 to {most:.4g} m with this cell and image, not {value:g}.")
        columns, rows = np.ceil(np.multiply((raster.width, raster.height), raster.pixel_size) / self.cell - _TOUCH)
        if rows * columns > MOST_CELLS:
            raise ValueError(f"{raster.path} would have over {MOST_CELLS:,} cells. Choose a larger --cell.")
        return int(rows), int(columns)

    def write(self, class_map: Path, raster: Raster, geopackage: Path, shapefile: Path) -> str:
        """Returns how much is to be sprayed, as a share of the pixels that hold data."""
        assert raster.pixel_size and raster.pixel_area
        chosen, field = self.choose_cells(class_map, raster.pixel_size, self.grid(raster))
        place = raster.dataset.transform * rasterio.Affine.scale(*(self.cell / side for side in raster.pixel_size))
        cells = np.flatnonzero(chosen)
        try:
            for first in range(0, max(len(cells), 1), CHUNK):
                rows, columns = np.divmod(cells[first : first + CHUNK], chosen.shape[1])
                x, y = place * (columns[:, None] + [0, 0, 1, 1], rows[:, None] + [0, 1, 1, 0])
                degrees = rasterio.warp.transform(raster.dataset.crs, WGS84, x.ravel(), y.ravel())
                values = [np.int32(rows), np.int32(columns), np.ones(len(rows), np.int32)]
                for path, crs, corners in (geopackage, raster.dataset.crs.wkt, (x, y)), (shapefile, WGS84, degrees):
                    squares = shapely.to_wkb(shapely.polygons(np.stack(corners, -1).reshape(-1, 4, 2)))
                    layer = {"geometry_type": "Polygon", "crs": crs, "append": first > 0}
                    pyogrio.raw.write(path, squares, values, ["row", "column", "spray"], **layer)
            if any(pyogrio.read_info(path)["features"] != len(cells) for path in (geopackage, shapefile)):
                raise pyogrio.errors.DataLayerError("cells are missing")
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise OSError(f"The spray map could not be written whole. Is the disk full? GDAL says: {error}") from error
        pixels = field[chosen].sum()
        share, area = pixels / max(field.sum(), 1), pixels * raster.pixel_area
        return f"{share:.2%} of the field, {area:,.2f} m2 in {len(cells):,} cells"

    def choose_cells(
        self, class_map: Path, pixel: tuple[float, float], grid: tuple[int, int]
    ) -> tuple[np.ndarray, ...]:
        """Which cells to spray, and how many pixels with data each has."""
        dx, dy = (side / self.cell for side in pixel)  # a pixel, in cells
        halo = math.ceil(self.min_patch / min(pixel))  # a patch that reaches past it is large enough
        changes, field = np.zeros((grid[0], grid[1] + 1), np.int64), np.zeros(grid, np.int64)
        with rasterio.open(class_map) as dataset:
            for top, left in product(range(0, dataset.height, BLOCK), range(0, dataset.width, BLOCK)):
                y0, x0 = max(top - halo, 0), max(left - halo, 0)
                classes = dataset.read(1, window=((y0, top + BLOCK + halo), (x0, left + BLOCK + halo)))
                own = np.s_[top - y0 : top - y0 + BLOCK, left - x0 : left - x0 + BLOCK]
                _count(field, classes[own] != NODATA, (top, dy), (left, dx))
                rows, starts, stops = self._runs(np.logical_or.reduce([classes == c for c in self.classes]), pixel)
                self._mark(changes, (rows + y0) * dy, dy, (starts + x0) * dx, (stops + x0) * dx)
        return (changes.cumsum(1, out=changes)[:, :-1] > 0) & (field > 0), field

    def _runs(self, plants: np.ndarray, pixel: tuple[float, float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, first column and end of each stretch of pixels in a patch that is large enough."""
        edges = np.flatnonzero(np.diff(plants, prepend=False, append=False))
        rows, starts = np.divmod(edges[::2], plants.shape[1] + 1)
        stops = starts + edges[1::2] - edges[::2]
        if not (self.min_patch and len(rows)):
            return rows, starts, stops
        labels, count = scipy.ndimage.label(plants, np.ones((3, 3)))
        patches, large = labels[rows, starts], np.zeros(count + 1, bool)
        for firsts, ends, side in (starts, stops, pixel[0]), (rows, rows + 1, pixel[1]):
            low, high = np.full(count + 1, max(plants.shape)), np.zeros(count + 1, int)
            np.minimum.at(low, patches, firsts)
            np.maximum.at(high, patches, ends)
            large |= (high - low) * side >= self.min_patch * (1 - _TOUCH)
        keep = large[patches]
        return rows[keep], starts[keep], stops[keep]

    def _mark(
        self, changes: np.ndarray, tops: np.ndarray, height: float, lefts: np.ndarray, rights: np.ndarray
    ) -> None:
        """In each row of cells that a stretch reaches, add 1 at the first cell reached and take 1 after the last."""
        reach, (count, end) = self.buffer / self.cell, changes.shape
        first, last = np.floor(tops - reach + _TOUCH).astype(int), np.ceil(tops + height + reach - _TOUCH) - 1
        for step in range(math.ceil(2 * reach + height) + 1):
            near = np.flatnonzero((first + step >= 0) & (first + step <= np.minimum(last, count - 1)))
            row = first[near] + step
            gap = np.maximum(row - tops[near] - height, tops[near] - row - 1).clip(0)
            across = np.sqrt((reach**2 - gap**2).clip(0)) - _TOUCH
            np.add.at(changes.ravel(), row * end + np.floor(lefts[near] - across).clip(0, end - 1).astype(int), 1)
            np.add.at(changes.ravel(), row * end + np.ceil(rights[near] + across).clip(0, end - 1).astype(int), -1)


def _count(field: np.ndarray, valid: np.ndarray, *axes: tuple[int, float]) -> None:
    """Add each pixel to the cell that holds its centre."""
    places = []
    for axis, (start, size) in reversed(list(enumerate(axes))):
        cells, firsts = np.unique(((start + 0.5 + np.arange(valid.shape[axis])) * size).astype(int), return_index=True)
        valid = np.add.reduceat(valid, firsts, axis, np.int32)
        places.append(cells)
    field[np.ix_(*places[::-1])] += valid
