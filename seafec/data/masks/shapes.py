"""The labelled polygons in COCO, YOLO, LabelMe and GIS files."""

import base64
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seafec.data.images import list_files
from seafec.data.masks.labels import MaskError
from seafec.data.masks.pairs import LABEL_ROW, photo_finder, refuse_unpaired
from seafec.data.raster import Raster
from seafec.extras import needs

with needs("geo"):
    import pycocotools.mask
    import pyogrio
    import rasterio.features
    import rasterio.warp
    import shapely
    import yaml
    from PIL import Image
    from rasterio._err import CPLE_BaseError

CLASS_FIELDS = ("class", "classname", "label", "category", "species", "type", "name")

Shape = tuple[str, Any]  # a label, and its shapely geometry


class Labelled(NamedTuple):
    """One photo's shapes, in pixels of a picture of `size` (width, height), or without one in shares of its sides."""

    file: Path
    photo: str
    size: tuple[int, int] | None
    shapes: list[Shape]


def read_labelled(labels: Path, photos: Sequence[Path]) -> dict[Path, Labelled]:
    """Match a COCO file, a YOLO data.yaml, or a folder of COCO, LabelMe or YOLO files, to their photos."""
    find, found, problems = photo_finder(photos), dict[Path, Labelled](), []
    folder = labels.parent if labels.suffix.lower() in (".yaml", ".yml") else labels
    documents = (
        list_files(labels, {".json"}) if labels.is_dir() else [labels] if labels.suffix.lower() == ".json" else []
    )
    entries = [entry for file in documents for entry in _checked(_json(file), file)]
    if not entries and folder.is_dir():
        names, texts = _yolo_names(labels), list_files(folder, {".txt"})
        rows = [file for file in texts if find(file.name, file) or LABEL_ROW.match(file.read_bytes())]
        entries = [entry for file in rows for entry in _checked(_yolo(file, names), file)]
    if not any(entry.shapes for entry in entries):
        raise MaskError(f"{labels} holds no masks, and no COCO, LabelMe or YOLO polygons. GIS layers need a mosaic.")
    for entry in entries:
        matches = find(entry.photo, entry.file)
        if len(matches) == 1 and found.setdefault(matches[0], entry) is not entry:
            problems.append(f"{matches[0]} is labelled in {found[matches[0]].file} and again in {entry.file}")
        elif len(matches) != 1 and (matches or entry.shapes):
            problems.append(f"{entry.file} labels {entry.photo}, which matches {len(matches)} photos")
    refuse_unpaired("polygons", problems)
    if entries[0].size is None:  # to YOLO, a photo without a file shows only background
        return {photo: found.get(photo, Labelled(labels, photo.name, None, [])) for photo in photos}
    return dict(sorted(found.items()))


def _checked(entries: Iterator[Labelled], file: Path) -> list[Labelled]:
    try:
        found = list(entries)
        if not all(isinstance(label, str) and label.strip() for entry in found for label, _ in entry.shapes):
            raise ValueError("one of them has no label")
        return found
    except (ValueError, LookupError, TypeError, shapely.errors.ShapelyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise MaskError(f"{file} cannot be read as polygons: {cause}.") from error


def _json(file: Path) -> Iterator[Labelled]:
    document = json.loads(file.read_bytes())
    if "shapes" in document:
        shapes = [(shape["label"], _labelme_shape(shape)) for shape in document["shapes"]]
        # The file is named after its photo, and goes on being so when both are renamed.
        yield Labelled(file, f"{file.stem}.json", (document["imageWidth"], document["imageHeight"]), shapes)
    elif "annotations" in document:
        names, by_image = {kind["id"]: kind["name"] for kind in document["categories"]}, defaultdict(list)
        if any(len({item["id"] for item in document[key]}) < len(document[key]) for key in ("images", "categories")):
            raise ValueError("two images or two categories share an id, as when files are joined without renumbering")
        for item in document["annotations"]:
            by_image[item["image_id"]].append((names[item["category_id"]], _coco_shape(item)))
        for image in document["images"]:
            yield Labelled(file, image["file_name"], (image["width"], image["height"]), by_image.pop(image["id"], []))
        if by_image:
            raise ValueError(f"it has annotations for the image ids {list(by_image)}, which it does not list")


def _coco_shape(item: dict[str, Any]) -> Any:
    if not (outline := item.get("segmentation")):
        raise ValueError(f"annotation {item.get('id')} is a box without an outline")
    if isinstance(outline, list):
        return shapely.MultiPolygon([_polygon(points) for points in outline])
    if isinstance(outline["counts"], list):
        outline = pycocotools.mask.frPyObjects(outline, *outline["size"])
    return _traced(pycocotools.mask.decode(outline))


def _labelme_shape(shape: dict[str, Any]) -> Any:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind == "rectangle":
        return shapely.envelope(shapely.multipoints(points))
    if kind == "circle":
        return shapely.Point(points[0]).buffer(math.dist(*points))
    if kind == "mask":
        return _traced(np.array(Image.open(io.BytesIO(base64.b64decode(shape["mask"])))), *map(int, points[0]))
    if kind not in ("polygon", "oriented_rectangle"):
        raise ValueError(f"{shape['label']!r} is drawn as a {kind}, which covers no area")
    return _polygon(points)


def _polygon(points: Any) -> Any:
    corners = np.array(points, float).reshape(-1, 2)
    if len(corners) < 3 or not np.isfinite(corners).all():
        raise ValueError(f"{corners.ravel().tolist()[:6]} is no polygon. Boxes cannot train a segmenter")
    return shapely.Polygon(corners)


def _traced(mask: np.ndarray, left: int = 0, top: int = 0) -> Any:
    filled = np.ascontiguousarray(mask > 0)
    parts = rasterio.features.shapes(filled.view(np.uint8), filled, transform=rasterio.Affine.translation(left, top))
    return shapely.MultiPolygon([shapely.geometry.shape(part) for part, _ in parts])


def _yolo(file: Path, names: dict[str, str] | None) -> Iterator[Labelled]:
    rows = [line.split() for line in file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    shapes = [(f"{float(label):g}", _polygon(points)) for label, *points in rows]
    if any(np.abs(np.subtract(outline.bounds, 0.5)).max() > 1 for _, outline in shapes):
        raise ValueError("coordinates must be shares of the photo's sides, from 0 to 1, not pixels")
    if names and (unnamed := [label for label, _ in shapes if label not in names]):
        raise ValueError(f"the class {unnamed[0]} is not among the {len(names)} that are named")
    yield Labelled(file, file.name, None, [(names[label] if names else label, outline) for label, outline in shapes])


def _yolo_names(labels: Path) -> dict[str, str] | None:
    """From the nearest data.yaml or classes.txt. Without one, the classes go by their numbers."""
    folders = labels, *labels.absolute().parents[:2]
    files = [labels, *(folder / name for folder in folders for name in ("data.yaml", "dataset.yaml", "classes.txt"))]
    if not (file := next(filter(Path.is_file, files), None)):
        return None
    try:
        text = file.read_text(encoding="utf-8-sig")
        names = text.strip().splitlines() if file.suffix == ".txt" else yaml.load(text, yaml.BaseLoader)["names"]
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise MaskError(f"{file} does not list the classes' names: {error}") from error
    return names if isinstance(names, dict) else {str(index): name for index, name in enumerate(names)}


def read_layer(source: str | Path, raster: Raster, field: str | None = None, labelled: bool = True) -> list[Shape]:
    """The polygons of `file` or `file.gpkg:layer`, in the raster's pixels."""
    file, layer = (source, None) if Path(source).exists() or ":" not in str(source) else str(source).rsplit(":", 1)
    try:
        layers = [name for name, kind in pyogrio.list_layers(file) if kind]
        if layer is None and len(layers) != 1:
            raise MaskError(f"{file} has the layers {layers}. Name one, as in {file}:LAYER.")
        meta, _, geometry, columns = pyogrio.raw.read(file, layer=layer or layers[0], force_2d=True)
        outlines = shapely.from_wkb(geometry)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, shapely.errors.ShapelyError) as error:
        raise MaskError(f"{source} cannot be read as a layer of polygons: {error}") from error
    if lost := (shapely.is_missing(outlines) | shapely.is_empty(outlines)).sum():  # as GDAL gives a damaged one too
        raise MaskError(f"{lost} of the features in {source} have no outline that can be read. Draw or delete them.")
    if not len(outlines) or (shapely.get_dimensions(outlines) < 2).any():
        raise MaskError(f"{source} must hold polygons, and no points or lines. Buffer those to the plants' size.")
    for name, crs in (source, meta["crs"]), (raster.path, raster.resolution):
        if not crs:
            raise MaskError(f"{name} has no coordinate system, so the polygons cannot be placed on the mosaic.")

    def to_pixels(points: np.ndarray) -> np.ndarray:
        x, y = rasterio.warp.transform(meta["crs"], raster.dataset.crs, *points.T)
        return np.column_stack(~raster.dataset.transform * (np.array(x), np.array(y)))

    try:
        outlines = shapely.transform(outlines, to_pixels)
    except CPLE_BaseError as error:
        raise MaskError(f"The coordinates in {source} are not in {meta['crs']}, as it says: {error}") from error
    if not shapely.intersects(shapely.envelope(outlines), shapely.box(0, 0, raster.width, raster.height)).any():
        raise MaskError(f"No polygon of {source} lies on {raster.path}. Is its coordinate system {meta['crs']}?")
    table = {name: column.tolist() for name, column in zip(meta["fields"], columns, strict=True)}
    labels = _labels(table, field, source) if labelled else None
    return list(zip(labels or [layer or layers[0]] * len(outlines), outlines, strict=True))


def _labels(table: dict[str, list], field: str | None, source: object) -> list[str] | None:
    """None for a layer whose attributes say nothing, so that it is all one class."""
    filled = {name: [x for x in values if x is not None and x == x and x != ""] for name, values in table.items()}
    if field is None:
        ids = [name for name, seen in filled.items() if name.lower() in ("id", "fid") and len(set(seen)) == len(seen)]
        if not (telling := [name for name in table if filled[name] and name not in ids]):
            return None
        usual = [name for name in telling if name.lower().replace("_", "") in CLASS_FIELDS]
        field = usual[0] if len(usual) == 1 else None
    if field not in table:
        raise MaskError(f"Say which attribute of {source} holds the class, with --class-field. It has {list(table)}.")
    if blank := len(table[field]) - len(filled[field]):
        raise MaskError(f"{blank} of the polygons in {source} have no {field!r}.")
    return [f"{value:g}" if isinstance(value, float) else str(value) for value in table[field]]
