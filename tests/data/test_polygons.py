"""Polygons in each format give the mask that they were traced from. All but the last two tests are synthetic."""

import base64
import io
import json
from itertools import combinations

import numpy as np
import pycocotools.mask
import pytest
import shapely
from PIL import Image

from seafec.data.masks import IGNORE, MaskError, read_masks
from seafec.data.raster import open_raster
from tests.rasters import PLACE, noise, write, write_layer

# The weed lies inside the crop, and comes first, so that drawing in the file's order would hide it.
BOXES = {"dock": (10, 12, 18, 20), "maïs": (4, 6, 30, 36)}
CLASSES = ["soil", "crop=maïs", "weed=dock+thistle"]
TRUTH = np.zeros((40, 48), np.uint8)
TRUTH[6:36, 4:30], TRUTH[12:20, 10:18] = 1, 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in "train", "val":
        (tmp_path / "images" / part).mkdir(parents=True)
        (tmp_path / "labels" / part).mkdir(parents=True)
        Image.new("RGB", (48, 40)).save(f"images/{part}/a.1.JPG")
    return tmp_path


def corners(box):
    return shapely.get_coordinates(shapely.box(*box))[:4]


def filled(box):
    mask = np.zeros(TRUTH.shape, np.uint8, order="F")
    mask[box[1] : box[3], box[0] : box[2]] = 1
    return mask


def coco(folder, outline=lambda box: [corners(box).ravel().tolist()], **image):
    document = {
        "images": [{"id": 7, "file_name": "C:\\val\\a.1.jpg", "width": 48, "height": 40} | image],
        "categories": [{"id": 5 - index, "name": name} for index, name in enumerate(BOXES)],
        "annotations": [
            {"image_id": 7, "category_id": 5 - index, "segmentation": outline(box)}
            for index, box in enumerate(BOXES.values())
        ],
    }
    (folder / "labels/all.json").write_text(json.dumps(document, default=bytes.decode), encoding="utf-8-sig")
    return "labels/all.json"


def joined_coco(folder):
    file = folder / coco(folder)
    document = json.loads(file.read_bytes())
    document["images"].append(document["images"][0] | {"file_name": "train/a.1.jpg"})
    file.write_text(json.dumps(document))
    return file


def run_lengths(box):
    edges = np.flatnonzero(np.diff(filled(box).ravel("F"), prepend=0, append=1))
    return {"size": [40, 48], "counts": np.diff(edges, prepend=0).tolist()}


def labelme(folder, kind="polygon"):
    shapes = []
    for label, box in BOXES.items():
        Image.new("1", (box[2] - box[0], box[3] - box[1]), 1).save(picture := io.BytesIO(), "PNG")
        points = corners(box).tolist() if kind == "polygon" else [box[:2], box[2:]]
        mask = base64.b64encode(picture.getvalue()).decode()
        shapes.append({"label": label, "shape_type": kind, "points": points, "mask": mask})
    (folder / "images/val/a.1.json").write_text(json.dumps({"shapes": shapes, "imageWidth": 48, "imageHeight": 40}))
    return "images"


def yolo(folder, source="labels", text=None, name="val/a.1.txt", encoding="utf-8-sig"):
    rows = [" ".join(map(str, [i, *(corners(box) / (48, 40)).ravel()])) for i, box in enumerate(BOXES.values())]
    (folder / "labels" / name).write_text(text or "\r\n\r\n".join(rows), encoding=encoding)
    (folder / "labels/README.txt").write_text("Exported from a labelling tool")
    (folder / "data.yaml").write_text("names: {0: dock, 1: maïs}", encoding="utf-8")
    return source


FORMS = {
    "COCO": coco,
    "COCO, compressed runs": lambda folder: coco(folder, lambda box: pycocotools.mask.encode(filled(box))),
    "COCO, runs": lambda folder: coco(folder, run_lengths),
    "LabelMe": labelme,
    "LabelMe rectangles": lambda folder: labelme(folder, "rectangle"),
    "LabelMe masks": lambda folder: labelme(folder, "mask"),
    "YOLO": yolo,
    "YOLO by its yaml": lambda folder: yolo(folder, "data.yaml"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_mask(folder, form):
    found = read_masks("images", FORMS[form](folder), CLASSES)
    assert found.legend.names == ("soil", "crop", "weed") and found.pairs[-1].photo.parent.name == "val"
    np.testing.assert_array_equal(found.legend.read(found.pairs[-1].mask), TRUTH)
    if "YOLO" in form:
        assert not found.legend.read(found.pairs[0].mask).any()
    else:
        assert len(found.pairs) == 1 and "Left out 1 photos" in str(found)


def test_a_data_yaml_is_read_whatever_else_lies_in_its_folder(folder):
    (folder / "scalars.json").write_text('{"loss": 2}\n{"loss": 1}\n')  # as a first run leaves
    coco(folder, lambda box: [[0, 0, 2, 0, 2, 2]])
    found = read_masks("images", yolo(folder, "data.yaml"), CLASSES)
    np.testing.assert_array_equal(found.legend.read(found.pairs[-1].mask), TRUTH)


def test_numbered_photos_in_numbered_folders_find_their_labels(folder):
    for plot in "plot71", "plot72":
        (folder / "plots" / plot).mkdir(parents=True)
        Image.new("RGB", (48, 40)).save(f"plots/{plot}/72.png")
    (folder / "labels/plot71").mkdir()
    found = read_masks("plots", yolo(folder, name="plot71/72.txt"), CLASSES)
    assert [found.legend.read(mask).any() for _, mask in found.pairs] == [True, False]


@pytest.mark.parametrize("make", [coco, labelme, yolo])
def test_the_labels_of_a_deleted_photo_do_not_pass_to_its_namesake(folder, make):
    (folder / "images/val/a.1.JPG").rename(folder / "images/val/b.JPG")
    with pytest.raises(MaskError, match="which matches 0 photos"):
        read_masks("images", make(folder), CLASSES)


def test_labels_that_name_no_folder_find_their_photo_in_any(folder):
    (folder / "images/train/a.1.JPG").rename(folder / "images/b.JPG")
    found = read_masks("images", coco(folder, file_name="a.1.jpg"), CLASSES)
    assert [pair.photo.as_posix() for pair in found.pairs] == ["images/val/a.1.JPG"]


def test_classes_are_found_ignored_and_redrawn_when_they_change(folder):
    found = read_masks("images", coco(folder))
    assert found.entries == ["background", "dock", "maïs"] and found.pixels[1] == 64
    assert read_masks("images", coco(folder), ["soil", "maïs", "ignore=dock"]).pixels[IGNORE] == 64
    assert read_masks("images", coco(folder, lambda box: [[0, 0, 2, 0, 2, 2, 0, 2]])).pixels[1:].sum() == 4


@pytest.mark.parametrize(
    ("make", "classes", "message"),
    [
        (coco, ["soil", "weed=dock"], r"No class takes the polygons labelled \['maïs'\]"),
        (coco, ["crop=maïs", "weed=dock"], "Put the background before it"),
        (lambda folder: coco(folder, lambda box: []), None, "a box without an outline"),
        (lambda folder: coco(folder, width=96, height=80), None, r"drawn on a picture of \(96, 80\)"),
        (lambda folder: coco(folder, file_name="b.jpg"), None, "b.jpg, which matches 0 photos"),
        (lambda folder: coco(folder, file_name="a.1.jpg"), None, "matches 2 photos"),
        (lambda folder: coco(folder, id=8), None, r"image ids \[7\]"),
        (joined_coco, None, "share an id"),
        (lambda folder: yolo(folder, text=" "), None, "no COCO, LabelMe or YOLO polygons"),
        (lambda folder: labelme(folder, "line"), None, "covers no area"),
        (lambda folder: yolo(folder, text="0 .5 .5 .1 .1"), None, "Boxes cannot"),
        (lambda folder: yolo(folder, text="0 1 1 30 1 30 30"), None, "not pixels"),
        (lambda folder: yolo(folder, text="2 0 0 1 0 1 1"), None, "class 2 is not among"),
        (lambda folder: yolo(folder, name="val/b.txt"), None, r"b\.txt, which matches 0 photos"),
        (lambda folder: yolo(folder, encoding="utf-16"), None, r"a\.1\.txt cannot be read"),
    ],
)
def test_polygons_that_would_give_wrong_labels(folder, make, classes, message):
    with pytest.raises(MaskError, match=message):
        read_masks("images", make(folder), classes)


PLANTS = [shapely.box(x, y, x + 12, y + 8) for x in range(5, 290, 35) for y in range(3, 190, 25)]
KINDS = ["crop", "weed"] * (len(PLANTS) // 2) + ["crop"] * (len(PLANTS) % 2)


@pytest.fixture
def mosaic(folder):
    """The first band is 100 plus the class, and the top left corner has no data."""
    pixels = noise(5, "uint16", (200, 300))
    pixels[0] = 100
    for plant, kind in zip(PLANTS, KINDS, strict=True):
        left, top, right, bottom = map(int, plant.bounds)
        pixels[0, top:bottom, left:right] += 1 + (kind == "weed")
    pixels[:, :50, :50] = 0
    return write(folder / "field.tif", pixels, names=["Blue", "Green", "Red", "Red edge", "NIR"], **PLACE)


def cut(mosaic, labels, **options):
    return read_masks(mosaic, labels, ["soil", "crop", "weed"], polygons={"tile": 32, "nodata": 0} | options)


def footprint(pair):
    with open_raster(pair.photo) as tile:
        return shapely.box(*tile.dataset.bounds)


@pytest.mark.parametrize(("name", "crs"), [("a.geojson", "EPSG:4326"), ("a.gpkg", "EPSG:3035"), ("a.shp", "EPSG:3857")])
def test_a_mosaic_is_cut_into_tiles_whose_masks_fit(mosaic, name, crs):
    found = cut(mosaic, write_layer(name, PLANTS, crs, id=range(len(PLANTS)), Class=KINDS))
    assert found.resolution == 0.5 and found.pixels[IGNORE] and found.pixels[:3].all()
    for photo, mask in found.pairs:
        with open_raster(photo) as tile:
            pixels, valid = tile.read()
        assert list(tile.names.values()) == ["blue", "green", "red", "rededge", "nir"] and tile.dtype == "uint16"
        np.testing.assert_array_equal(found.legend.read(mask), np.where(valid, pixels[0] - 100, IGNORE))


def test_blocks_lie_apart_and_only_the_labelled_area_counts(mosaic):
    write_layer("a.gpkg", PLANTS, layer="plants", species=KINDS)
    write_layer("a.gpkg", [shapely.Polygon([(60, 0), (300, 0), (300, 200)])], layer="plot")
    found = cut(mosaic, "a.gpkg:plants", area="a.gpkg:plot", block=32)
    assert 0.7 * 24000 < found.pixels[:3].sum() < 24000 and "which lie outside" in str(found)
    for first, second in combinations(found.pairs, 2):
        gap = footprint(first).distance(footprint(second))
        assert gap == 0 if first.photo.parent == second.photo.parent else gap >= 4
    with pytest.raises(MaskError, match="Name one"):
        cut(mosaic, "a.gpkg")


def test_a_layer_without_attributes_is_one_class(mosaic):
    assert cut(mosaic, write_layer("weed.geojson", PLANTS)).pixels[:3].astype(bool).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("shapes", "fields", "options", "message"),
    [
        (PLANTS, {"sort": KINDS}, {}, "--class-field"),
        (PLANTS, {"class": [*KINDS[1:], None]}, {}, "1 of the polygons"),
        (PLANTS, {"class": KINDS}, {"nodata": None}, "--nodata=0"),
        (PLANTS[:2], {"class": KINDS[:2]}, {}, "--area"),
        ([shapely.box(900, 0, 999, 9)], {}, {}, "No polygon"),
        ([shapely.Point(5, 5)], {}, {}, "no points or lines"),
    ],
)
def test_layers_that_would_give_wrong_labels(mosaic, folder, shapes, fields, options, message):
    with pytest.raises(ValueError, match=message):
        cut(mosaic, write_layer("weed.gpkg", shapes, **fields), **options)
    assert not list(folder.glob("work_dirs/*/*"))


def test_a_layer_whose_coordinate_system_is_lost_is_refused(mosaic, folder):
    write_layer("weed.shp", PLANTS)
    (folder / "weed.prj").unlink()
    with pytest.raises(MaskError, match="no coordinate system"):
        cut(mosaic, "weed.shp")
    document = json.loads(write_layer(folder / "weed.geojson", PLANTS).read_text())
    (folder / "weed.geojson").write_text(json.dumps({**document, "crs": None}))
    with pytest.raises(MaskError, match="are not in EPSG:4326"):
        cut(mosaic, "weed.geojson")


def test_a_damaged_outline_is_not_dropped(mosaic, folder):
    document = json.loads(write_layer(folder / "weed.geojson", PLANTS).read_text())
    document["features"][3]["geometry"]["coordinates"][0][1][0] = None
    (folder / "weed.geojson").write_text(json.dumps(document))
    with pytest.raises(MaskError, match=r"1 of the features in weed\.geojson have no outline"):
        cut(mosaic, "weed.geojson")


def test_a_roboflow_export_gives_the_area_of_its_yolo_polygons(real_data):
    part = real_data / "sesame-crop-weed/test"
    found = read_masks(part / "images", part / "labels")
    assert found.legend.names == ("background", "crop", "weed") and len(found.pairs) == 23
    for photo, mask in found.pairs:
        rows = np.loadtxt(part / "labels" / f"{photo.stem}.txt", ndmin=2)
        area = shapely.union_all(shapely.polygons(rows[:, 1:].reshape(-1, 4, 2))).area
        assert (found.legend.read(mask) > 0).mean() == pytest.approx(area, abs=0.005)


def test_growingsoy_s_coco_files_give_its_masks(real_data):
    photos, masks = real_data / "growingsoy/labeled/valid", real_data / "growingsoy/masks/valid"
    drawn = read_masks(photos, photos, ["soil", "soy=soy_plant", "weed=caruru_weed+grassy_weed"])
    given = read_masks(photos, masks, ["soil=0", "soy=255,0,0", "weed=0,255,0"])
    ours, theirs = (np.array([found.legend.read(mask) for _, mask in found.pairs]) for found in (drawn, given))
    assert (ours == theirs).mean() > 0.98  # those masks also fill the pixels that an outline only touches
