"""Turn polygons into masks on disk, and an orthomosaic into tiles, which are then read like any others."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from seafec.data.images import list_images
from seafec.data.masks.labels import MaskError
from seafec.data.masks.legend import IGNORE, Legend
from seafec.data.masks.pairs import Pair
from seafec.data.masks.shapes import Shape, read_labelled, read_layer
from seafec.data.raster import Raster, open_raster
from seafec.extras import needs

with needs("geo"):
    import rasterio.features
    import shapely
    from PIL import Image

BLOCKS = 25  # by default, about this many cover the labelled area
BACKGROUNDS = ("background", "bg", "soil", "ground", "rest", "other")
FORMAT = 1  # of what is drawn, so that a later release does not reuse it

Drawn = tuple[Path, list[Pair], "Painter", list[str]]  # the photos' folder first, and notes for the user last


@dataclass(frozen=True)
class Options:
    """Where the masks go, and the rest for a mosaic alone. docs/survey.md describes each."""

    cache: str | Path = "work_dirs/polygons"
    class_field: str | None = None
    area: str | Path | None = None
    nodata: float | str | None = None
    tile: int = 512
    block: float | None = None


class Painter:
    """Gives each polygon its class. `classes` is `["soil", "crop=soy", "weed=grass+dock", "ignore=unsure"]`."""

    def __init__(self, shapes: Iterable[Shape], classes: Sequence[str] | None) -> None:
        labels = sorted({label.strip() for label, _ in shapes})
        self.entries = list(classes or dict.fromkeys(["background", *labels]))
        owners: dict[str, str] = {}
        names: list[str] = []
        for entry in self.entries:
            name, _, given = (entry, "", "") if entry in labels else map(str.strip, entry.partition("="))
            names.append(name)
            for label in [given or name] if (given or name) in labels else (given or name).split("+"):
                if owners.setdefault(label, name) != name:
                    raise MaskError(f"The label {label!r} is given to both {owners[label]!r} and {name!r}.")
        if unknown := [label for label in labels if label not in owners]:
            raise MaskError(
                f"No class takes the polygons labelled {unknown}. Name the background, then each class with its "
                "labels, as in: soil crop=maize weed=dock+thistle ignore=unsure"
            )
        kept = [name for name in dict.fromkeys(names) if name.lower() != "ignore"]
        self.indices = {label: kept.index(name) if name in kept else IGNORE for label, name in owners.items()}
        self.legend = Legend.named({name: index for index, name in enumerate(kept)} | {"ignore": IGNORE})
        if 0 in map(self.indices.get, labels) and kept[0].strip("_").lower() not in BACKGROUNDS:
            raise MaskError(
                f"The first class takes all that no polygon covers, and {kept[0]!r} has polygons. Put the background "
                f"before it, or if it is the background, call it one of {', '.join(BACKGROUNDS)}."
            )

    def paint(self, shapes: Iterable[Shape], shape: tuple[int, int], transform: rasterio.Affine) -> np.ndarray:
        """A pixel is in a polygon if its centre is. Small polygons lie on top, so that a weed in a crop row shows."""
        parts = [(outline, self.indices[label.strip()]) for label, outline in shapes if not outline.is_empty]
        parts.sort(key=lambda part: (-part[0].area, part[1]))
        mask = np.zeros(shape, np.uint8)
        return rasterio.features.rasterize(parts, out=mask, transform=transform) if parts else mask


def draw_photos(images: Path, labels: Path, classes: Sequence[str] | None, options: Options) -> Drawn:
    if Path(options.cache).resolve().is_relative_to(images.resolve()):
        raise MaskError(f"The masks would be drawn in {options.cache}, and then be taken for photos of {images}.")
    photos = list_images(images)
    found = read_labelled(labels, photos)
    shapes = [shape for entry in found.values() for shape in entry.shapes]
    painter = Painter(shapes, classes)
    names = {photo: f"{photo.relative_to(images)}.png" for photo in found}

    def draw(folder: Path) -> None:
        for photo, entry in found.items():
            with open_raster(photo) as raster:
                width, height = raster.width, raster.height
            if entry.size not in (None, (width, height)):
                raise MaskError(
                    f"{entry.file} was drawn on a picture of {entry.size}, and {photo} is {(width, height)}"
                    + " once turned by its EXIF data" * raster.turned
                )
            scale = rasterio.Affine.identity() if entry.size else rasterio.Affine.scale(1 / width, 1 / height)
            (folder / names[photo]).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(painter.paint(entry.shapes, (height, width), scale)).save(folder / names[photo])

    sizes = [(names[photo], entry.size, len(entry.shapes)) for photo, entry in found.items()]
    folder = _cached(options.cache, draw, list(found), shapes, (sizes, painter.indices))
    notes = [f"Drew {len(shapes)} polygons, in {folder}. Photos with none: {sum(not count for *_, count in sizes)}."]
    if unlabelled := [str(photo) for photo in photos if photo not in found]:
        notes.append(f"Left out {len(unlabelled)} photos that {labels} does not label, such as {unlabelled[0]}.")
    pairs = [Pair(photo, folder / name) for photo, name in names.items()]
    return images, pairs, painter, notes


def draw_mosaic(mosaic: Path, labels: Path, classes: Sequence[str] | None, options: Options) -> Drawn:
    """Tiles go in one folder for each block of ground."""
    with open_raster(mosaic, options.nodata) as raster:
        shapes, frame = read_layer(labels, raster, options.class_field), shapely.box(0, 0, raster.width, raster.height)
        painter, area = Painter(shapes, classes), frame
        tree = shapely.STRtree([outline for _, outline in shapes])
        if options.area is None:
            reach = shapely.geometrycollections(tree.geometries).convex_hull.intersection(frame).area / frame.area
            if reach < 0.25:
                raise MaskError(
                    f"The polygons lie within {reach:.0%} of {mosaic}, and any plant elsewhere would train as "
                    "background. Give --area, a file with the outline of what was labelled, or --area all."
                )
        elif str(options.area) != "all":
            plots = [plot for _, plot in read_layer(options.area, raster, labelled=False)]
            area = shapely.union_all(shapely.make_valid(plots)).intersection(frame)

        def draw(folder: Path) -> None:
            raster.check_whole()
            for block, rows, columns in _lay_tiles(raster, area, options):
                place, name = rasterio.Affine.translation(columns.start, rows.start), f"{rows.start}-{columns.start}"
                pixels, valid = raster.read(rows, columns)
                near = tree.query(shapely.box(columns.start, rows.start, columns.stop, rows.stop))
                mask = painter.paint([shapes[index] for index in near], valid.shape, place)
                mask[~valid | rasterio.features.geometry_mask([area], valid.shape, place)] = IGNORE
                if (mask != IGNORE).any():
                    for kind in "images", "masks":
                        (folder / kind / block).mkdir(parents=True, exist_ok=True)
                    Image.fromarray(mask).save(folder / "masks" / block / f"{name}.png")
                    _write_tile(folder / "images" / block / f"{name}.tif", pixels, valid, raster, place)
            if not (folder / "images").exists():
                raise MaskError(f"{mosaic} has no data in the labelled area.")

        settings = astuple(replace(options, cache="", area=None)), painter.indices, raster.names, raster.missing
        folder = _cached(options.cache, draw, [mosaic], [*shapes, ("", area)], (settings, raster.georeference))
    tiles = list_images(folder / "images")
    pairs = [Pair(tile, folder / "masks" / tile.parent.name / f"{tile.stem}.png") for tile in tiles]
    where = "the labelled area" if area is not frame else "the mosaic, all of which counts as labelled"
    notes = [f"Cut {len(tiles)} tiles in {len({tile.parent for tile in tiles})} blocks from {where}, in {folder}."]
    if outside := len(shapes) - len(tree.query(area, "intersects")):
        notes.append(f"Left out {outside} of {len(shapes)} polygons, which lie outside it.")
    return folder / "images", pairs, painter, notes


def _lay_tiles(raster: Raster, area: shapely.Geometry, options: Options) -> Iterable[tuple[str, slice, slice]]:
    """Blocks are a quarter of a tile apart, so that a plant is not both trained on and scored."""
    tile, gap = options.tile, options.tile // 4
    side = options.block / (raster.resolution or 1) if options.block else math.sqrt(area.area / BLOCKS)
    count = max(int(side / tile), 1)
    left, top, right, bottom = map(round, area.bounds)

    def spans(low: int, high: int) -> list[tuple[int, slice]]:
        starts = product(enumerate(range(low, high, count * tile + gap)), range(0, count * tile, tile))
        found = [(block, start + offset) for (block, start), offset in starts if start + offset + gap <= high]
        return [(block, slice(start, min(start + tile, high))) for block, start in found]

    for (block_row, rows), (block_column, columns) in product(spans(top, bottom), spans(left, right)):
        if area.intersects(shapely.box(columns.start, rows.start, columns.stop, rows.stop)):
            yield f"block{block_row}-{block_column}", rows, columns


def _write_tile(path: Path, pixels: np.ndarray, valid: np.ndarray, raster: Raster, place: rasterio.Affine) -> None:
    grid = *valid.shape[::-1], len(pixels), raster.dataset.crs, raster.dataset.transform * place, pixels.dtype
    with rasterio.open(path, "w", "GTiff", *grid, photometric="MINISBLACK", interleave="band") as file:
        file.write(pixels)
        file.descriptions = list(raster.names.values())
        if not valid.all():
            file.write_mask(valid)


def _cached(
    cache: str | Path, draw: Callable[[Path], None], files: list[Path], shapes: list[Shape], rest: object
) -> Path:
    """A folder that is named after all that it depends on, and appears only when it is whole."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(repr((FORMAT, stamps, rest, [label for label, _ in shapes])).encode())
    key.update(b"".join(outline.wkb for _, outline in shapes))
    folder = Path(cache, key.hexdigest()[:16]).absolute()
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            draw(draft := Path(scratch, "draft"))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process drew the same first
                    raise
    return folder
