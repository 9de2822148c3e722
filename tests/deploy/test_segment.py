"""`seafec segment`, on synthetic images whose right class is each pixel's largest band."""

import csv
import os
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import torch
from PIL import Image, ImageOps
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.transform import Affine

from seafec.cli import main
from seafec.deploy import OnnxModel, SegmenterInfo, export_onnx, overlay, predict_tiled, segment
from tests.rasters import PLACE, write

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def field(bands=3, dtype="uint8", height=70, width=101):
    """Noise with one clearly largest band at each pixel."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(1, 100, (bands, height, width))
    np.put_along_axis(pixels, rng.integers(0, bands, (1, height, width)), rng.integers(150, 250, (1, height, width)), 0)
    return (pixels * {"uint8": 1, "uint16": 257, "float32": 1 / 255}[dtype]).astype(dtype)


def run(model, image, *options):
    main(["segment", str(model), str(image), "--out", str(image.parent / "out"), *map(str, options)])
    with rasterio.open(image.parent / "out" / f"{image.stem}_classes.tif") as dataset:
        return dataset.read(1)


def refusal(capsys, model, image, *options):
    with pytest.raises(SystemExit) as stop:
        run(model, image, *options)
    assert stop.value.code
    assert not list(image.parent.glob("out/*"))
    return f"{capsys.readouterr().err}{stop.value.code}"


def cover_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def calls(monkeypatch):
    """The number of tiles in each call of the model."""
    sizes, call = [], OnnxModel.__call__
    monkeypatch.setattr(OnnxModel, "__call__", lambda self, x: (sizes.append(len(x)), call(self, x))[1])
    return sizes


def test_writes_a_map_in_the_same_place_with_overlay_and_cover(brightest_band, tmp_path, capsys):
    pixels = field()
    pixels[:, :20, :30] = 0
    pixels[pixels.argmin(0)[40, 40], 40, 40] = 0  # a shadow in one band is still data
    expected = np.where(pixels.any(0), pixels.argmax(0), 255)
    assert (run(brightest_band(), write(tmp_path / "a.tif", pixels, nodata=0, **PLACE)) == expected).all()

    out = tmp_path / "out"
    assert sorted(os.listdir(out)) == ["a_classes.tif", "a_classes.tif.aux.xml", "a_cover.csv", "a_overlay.png"]
    with rasterio.open(out / "a_classes.tif") as result:
        assert (result.crs, result.transform, result.nodata) == (PLACE["crs"], PLACE["transform"], 255)
        assert (result.block_shapes, result.profile["compress"]) == ([(256, 256)], "deflate")
        assert result.colormap(1)[2] == (255, 0, 0, 255)
        rasterio.shutil.copy(result, tmp_path / "seen.vrt", driver="VRT")
    assert [name.text for name in ElementTree.parse(tmp_path / "seen.vrt").iter("Category")] == ["soil", "crop", "weed"]

    for value, row in enumerate(cover_of(out / "a_cover.csv")):
        count = (expected == value).sum()
        assert int(row["pixels"]) == count
        assert float(row["percent"]) == pytest.approx(100 * count / (70 * 101 - 600), abs=1e-4)
        assert float(row["square_metres"]) == pytest.approx(count * (0.5 / 0.9996) ** 2, rel=1e-5)  # UTM's scale

    picture = np.array(Image.open(out / "a_overlay.png")).transpose(2, 0, 1)
    picture, caption = picture[:, :70, :101], picture[:3, 70:].reshape(3, -1).T.tolist()
    assert ((picture[3] == 0) == (expected == 255)).all()
    assert (picture[:3] == pixels)[:, expected == 0].all()
    magenta = np.array([255, 0, 255])[:, None]
    assert (
        np.abs(picture[:3, expected == 2] - (95 * pixels[:, expected == 2].astype(int) + 160 * magenta) / 255).max()
        <= 1
    )
    assert [255, 0, 255] in caption and [0, 160, 255] in caption
    printed = capsys.readouterr()
    assert "weed" in printed.out and "100%" in printed.err


@pytest.mark.parametrize(
    ("name", "bands", "dtype", "options"),
    [
        ("a.png", 3, "uint8", {}),
        ("a.png", 3, "uint16", {}),
        ("feld ü (1).v2.TIF", 3, "uint8", {"tiled": True, "compress": "lzw"}),
        ("a.tif", 5, "uint16", {"interleave": "band"}),
        ("a.tif", 5, "float32", {}),
        ("a.tif", 4, "uint8", {}),  # GDAL labels the fourth band alpha
    ],
)
def test_formats(brightest_band, tmp_path, name, bands, dtype, options):
    pixels = field(bands, dtype)
    assert (run(brightest_band(bands, dtype), write(tmp_path / name, pixels, **options)) == pixels.argmax(0)).all()


@pytest.mark.parametrize("size", [(1, 1), (1, 90), (33, 5)])
def test_images_smaller_than_a_tile(brightest_band, tmp_path, size):
    pixels = field(3, "uint8", *size)
    assert (run(brightest_band(), write(tmp_path / "a.png", pixels)) == pixels.argmax(0)).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_stand_as_a_viewer_shows_them(brightest_band, tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(field().transpose(1, 2, 0)).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    upright = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))
    assert (run(brightest_band(), tmp_path / "a.jpg") == upright.argmax(2)).all()
    assert cover_of(tmp_path / "out/a_cover.csv")[0]["square_metres"] == ""


def test_palette_png_is_read_by_colour(brightest_band, tmp_path):
    indices = field().argmax(0).astype(np.uint8)
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 200, 200, 0, 0, 0, 200, 0])
    image.save(tmp_path / "a.png", transparency=2)
    assert (run(brightest_band(), tmp_path / "a.png") == np.array([2, 0, 255])[indices]).all()


@pytest.mark.parametrize("kind", ["alpha.png", "alpha16.tif", "mask.tif", "white.tif", "nan.tif", "marker.tif"])
def test_every_way_to_say_no_data(brightest_band, tmp_path, kind):
    dtype = {"alpha16.tif": "uint16", "nan.tif": "float32", "marker.tif": "float32"}.get(kind, "uint8")
    pixels, path = field(3, dtype), tmp_path / kind
    valid = np.add(*np.indices(pixels.shape[1:])) > 75
    expected = np.where(valid, pixels.argmax(0), 255)
    if kind.startswith("alpha"):
        rgba = np.concatenate([pixels, valid[None].astype(dtype) * np.iinfo(dtype).max])
        write(path, rgba, **({"photometric": "RGB", "alpha": "YES"} if dtype == "uint16" else {}))
    elif kind == "mask.tif":
        with rasterio.open(write(path, pixels), "r+") as dataset:
            dataset.write_mask(valid)
    elif kind == "white.tif":
        write(path, np.where(valid, pixels, 255), nodata=255)
    else:
        pixels[1, ~valid] = np.nan if kind == "nan.tif" else -10000
        write(path, pixels, nodata=None if kind == "nan.tif" else -10000)
    assert (run(brightest_band(3, dtype), path) == expected).all()


def test_bands_by_option_or_by_label(brightest_band, tmp_path):
    pixels = field()
    five = write(tmp_path / "a.tif", pixels[[0, 2, 0, 1, 1]])
    assert (run(brightest_band(), five, "--bands", 3, 4, 2) == pixels.argmax(0)).all()
    with rasterio.open(write(tmp_path / "bgr.tif", pixels[::-1], photometric="MINISBLACK"), "r+") as dataset:
        dataset.colorinterp = [ColorInterp.blue, ColorInterp.green, ColorInterp.red]
    assert (run(brightest_band(), tmp_path / "bgr.tif") == pixels.argmax(0)).all()


def test_named_bands_are_found_in_any_order_and_printed(brightest_band, tmp_path, capsys):
    model, pixels = brightest_band(dtype="uint16", band_names=["NIR", "red", "red edge"]), field(3, "uint16")
    image = write(tmp_path / "a.tif", pixels[[1, 1, 1, 2, 0]], ["Blue", "Green", "Red", "Red_Edge", "Near infrared"])
    assert "3 unnamed bands" in refusal(capsys, model, write(tmp_path / "b.tif", pixels))
    assert (run(model, image) == pixels.argmax(0)).all()
    assert "Bands 5 3 4 are the model's 3 bands (nir, red, rededge)" in capsys.readouterr().out


def test_scale_comes_from_the_ground_resolution(brightest_band, tmp_path, capsys, calls):
    image, model = (
        write(tmp_path / "a.tif", field(height=128, width=128), **PLACE),
        brightest_band(scale=0.5, resolution=1),
    )
    assert "--scale" in refusal(capsys, model, write(tmp_path / "b.png", field()))
    assert "too coarse" in refusal(capsys, brightest_band(resolution=0.01), image)
    calls.clear()
    run(model, image, "--overlap", 0)
    assert calls == [1] and "Scale 0.25, from 50 cm a pixel here and 100 cm in training" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "dtype", "blank"),
    [
        ("a.tif", "uint8", 255),
        ("a.png", "uint8", 0),
        ("a.tif", "uint16", 65535),
        ("a.tif", "float32", -10000),
        ("a.tif", "float32", 9999999),
    ],
)
def test_a_blank_surround_is_asked_about(brightest_band, tmp_path, capsys, name, dtype, blank):
    model, pixels = brightest_band(3, dtype), field(3, dtype)
    pixels[:, 40:, 30:] = blank
    image = write(tmp_path / name, pixels, **PLACE if name == "a.tif" else {})
    assert f"--nodata={blank} " in refusal(capsys, model, image)
    assert f"--nodata={blank} " in refusal(capsys, model, image, "--nodata", 7)  # another image's surround
    assert ((run(model, image, f"--nodata={blank}") == 255) == (pixels == blank).all(0)).all()
    assert (run(model, image, "--nodata", "none") != 255).all()


def test_control_points_and_world_files_carry_over(brightest_band, tmp_path):
    points = [GroundControlPoint(row, col, 9 + col / 1e5, 45 - row / 1e5) for row, col in [(0, 0), (0, 9), (9, 0)]]
    run(brightest_band(), write(tmp_path / "a.tif", field(), gcps=points, crs="EPSG:4326"))
    with rasterio.open(tmp_path / "out/a_classes.tif") as result:
        assert [point.x for point in result.gcps[0]] == [point.x for point in points]
        assert result.gcps[1] == "EPSG:4326"
    run(brightest_band(), write(tmp_path / "b.jpg", field(), transform=PLACE["transform"], worldfile="YES"))
    with rasterio.open(tmp_path / "out/b_classes.tif") as result:
        assert result.transform == PLACE["transform"]


def test_area_is_on_the_ground_in_web_mercator(brightest_band, tmp_path):
    sixty_north = Affine(1, 0, 0, 0, -1, 8_399_738)  # where a map metre is half a metre
    run(brightest_band(), write(tmp_path / "a.tif", field(), crs="EPSG:3857", transform=sixty_north))
    area = sum(float(row["square_metres"]) for row in cover_of(tmp_path / "out/a_cover.csv"))
    assert area == pytest.approx(70 * 101 / 4, rel=0.005)


def test_empty_tiles_are_skipped(brightest_band, tmp_path, calls, capsys):
    model, pixels = brightest_band(), np.zeros((3, 320, 320), np.uint8)
    calls.clear()
    assert (run(model, write(tmp_path / "none.tif", pixels, nodata=0)) == 255).all()
    assert not calls and "Every pixel is nodata" in capsys.readouterr().out
    pixels[2, 100, 200] = 9
    classes = run(model, write(tmp_path / "one.tif", pixels, nodata=0), "--overlap", 0)
    assert calls == [1] and classes[100, 200] == 2 and (classes != 255).sum() == 1


def test_the_colour_under_a_gap_does_not_reach_the_model(tmp_path):
    info = SegmenterInfo("abc", [(0, 0, 0)] * 3, [0] * 3, [1] * 3, tile=32)
    net = torch.nn.InstanceNorm2d(3, affine=True)
    model = export_onnx(net, torch.randn(1, 3, 32, 32), tmp_path / "m.onnx", info=info)
    pixels = field(height=32, width=32) // np.array([1, 2, 4], np.uint8)[:, None, None] + 1
    alone = run(model, write(tmp_path / "alone.tif", pixels[..., :16]))
    pixels[..., 16:] = 0
    assert (run(model, write(tmp_path / "a.tif", pixels, nodata=0))[:, :16] == alone).all()


@pytest.mark.parametrize("scale", [1, 0.4])
def test_panels_give_the_same_map_as_predict_tiled(tmp_path, monkeypatch, scale):
    info = SegmenterInfo("abc", [(0, 0, 0), (0, 99, 0), (99, 0, 0)], [90, 100, 110], [50, 60, 70], 32, scale)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3, padding=1), torch.nn.InstanceNorm2d(3, affine=True))
    model = export_onnx(net, torch.randn(1, 3, 32, 32), tmp_path / "m.onnx", info=info)
    pixels = field(height=90, width=2100)
    image = write(tmp_path / "a.tif", pixels)
    whole, picture = run(model, image), (tmp_path / "out/a_overlay.png").read_bytes()
    assert (whole == predict_tiled(model, pixels).numpy()).all()
    monkeypatch.setattr(segment, "STRIP_BYTES", 500_000)
    assert (run(model, image) == whole).all()
    assert (tmp_path / "out/a_overlay.png").read_bytes() == picture
    with rasterio.open(tmp_path / "out/a_classes.tif") as result:
        assert result.overviews(1) == [4]


def test_scale_comes_from_the_model_unless_given(brightest_band, tmp_path, calls):
    model, image = brightest_band(scale=0.25), write(tmp_path / "a.png", field(height=128, width=128))
    calls.clear()
    assert run(model, image, "--overlap", 0).shape == (128, 128)
    run(model, image, "--overlap", 0, "--scale", 1)
    assert calls == [1, 4, 4, 4, 4]


@pytest.mark.parametrize(
    ("bands", "dtype", "options", "cause"),
    [
        (5, "uint8", [], "has 5 unnamed bands, and the model takes 3 unnamed bands. Name them"),
        (1, "uint8", [], "has 1 unnamed band, and the model takes 3"),
        (3, "uint16", [], "it is uint16, and the model takes uint8"),
        (3, "uint8", ["--bands", 1, 2, 4], "from 1 to 3"),
        (3, "uint8", ["--overlap", 32], "overlap"),
        (3, "uint8", ["--nodata", "white"], "a number or 'none'"),
        (3, "uint8", ["--tile", 0], "tile size"),
        (3, "uint8", ["--scale", 0], "scale must be positive"),
    ],
)
def test_images_and_options_that_do_not_fit(brightest_band, tmp_path, capsys, bands, dtype, options, cause):
    assert cause in refusal(capsys, brightest_band(), write(tmp_path / "a.tif", field(bands, dtype)), *options)


def test_transparency_is_not_taken_for_a_fourth_band(brightest_band, tmp_path, capsys):
    Image.fromarray(field().transpose(1, 2, 0)).convert("RGBA").save(tmp_path / "a.png")
    assert "(red, green, blue) besides alpha, and the model takes 4" in refusal(
        capsys, brightest_band(4), tmp_path / "a.png"
    )


def test_a_tile_too_large_for_memory_is_refused(brightest_band, tmp_path, capsys):
    rasterio.open(tmp_path / "a.tif", "w", None, 9000, 9000, 3, dtype="uint8", tiled=True, sparse_ok=True).close()
    assert "8000 x 8000" in refusal(capsys, brightest_band(), tmp_path / "a.tif", "--scale", 0.004)


@pytest.mark.parametrize("kept", [0, 0.5, 0.97])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jpg", {}),
        ("a.jpg", {"progressive": "ON"}),
        ("a.png", {}),
        ("a.tif", {}),
        ("a.tif", {"interleave": "band"}),
        ("a.tif", {"tiled": True, "compress": "deflate"}),
        ("a.tif", {"tiled": True, "compress": "jpeg"}),
    ],
)
def test_truncated_files_fail_before_any_work(brightest_band, tmp_path, capsys, calls, name, options, kept):
    model, image = brightest_band(), write(tmp_path / name, field(height=300, width=300), **options)
    os.truncate(image, int(image.stat().st_size * kept))
    calls.clear()
    assert f"{name} cannot be read: it is truncated" in refusal(capsys, model, image)
    assert not calls


def test_models_that_cannot_be_used(brightest_band, tmp_path, capsys):
    image, model = write(tmp_path / "a.png", field()), tmp_path / "m.onnx"
    assert "no model file" in refusal(capsys, model, image)
    model.write_bytes(brightest_band().read_bytes()[:100])
    assert "truncated" in refusal(capsys, model, image)
    export_onnx(torch.nn.Conv2d(3, 3, 1), torch.randn(1, 3, 8, 8), model)
    assert "has no metadata" in refusal(capsys, model, image)


def test_a_bad_image_does_not_stop_the_others_and_namesakes_stay_apart(brightest_band, tmp_path, capsys):
    images = [tmp_path / name for name in ("lost.jpg", "100/a.png", "101/a.png", "101/a.tif", "b.png", "b.png")]
    for image in images[1:]:
        image.parent.mkdir(exist_ok=True)
        write(image, field())
    with pytest.raises(SystemExit, match="1 of 5 images failed"):
        main(["segment", str(brightest_band()), *map(str, images), "--out", str(tmp_path / "out")])
    assert "lost.jpg does not exist" in capsys.readouterr().err
    names = sorted(path.name.removesuffix("_classes.tif") for path in tmp_path.glob("out/*.tif"))
    assert names == ["100_a_png", "101_a_png", "101_a_tif", "b"]


@pytest.mark.parametrize("name", ["a_overlay.png", "a_classes.tif"])
def test_no_input_is_overwritten(brightest_band, tmp_path, name):
    images = [write(tmp_path / "a.tif", field()), write(tmp_path / name, field())]
    before = images[1].read_bytes()
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(SystemExit, match="would be overwritten"):
        main(["segment", str(brightest_band()), *map(str, images), "--out", str(tmp_path / "link")])
    assert images[1].read_bytes() == before


def test_only_the_same_image_replaces_its_results(brightest_band, tmp_path, capsys):
    image, out = write(tmp_path / "DJI_0001.png", field()), tmp_path / "out"
    run(brightest_band(), image)
    (tmp_path / "moved").mkdir()
    main(["segment", str(brightest_band(classes="abc")), shutil.copy(image, tmp_path / "moved"), "--out", str(out)])
    assert cover_of(out / "DJI_0001_cover.csv")[0]["class"] == "a"
    write(image, field()[::-1])  # the next flight's card
    for _ in "with the map", "with only the files beside it":
        before = {path: path.read_bytes() for path in out.iterdir()}
        with pytest.raises(SystemExit):
            run(brightest_band(), image)
        assert "another --out" in capsys.readouterr().err
        assert {path: path.read_bytes() for path in out.iterdir()} == before
        (out / "DJI_0001_classes.tif").unlink(missing_ok=True)


@pytest.mark.parametrize("after", [1, 4, 6, 10])
def test_a_signal_among_the_renames_leaves_the_old_set(brightest_band, tmp_path, monkeypatch, after):
    image, out, other = write(tmp_path / "a.tif", field(), **PLACE), tmp_path / "out", brightest_band(classes="abc")
    run(brightest_band(), image)
    before, done, rename = {path: path.read_bytes() for path in out.iterdir()}, [], Path.replace

    def interrupted(self, target):
        done.append(rename(self, target))
        assert all(path.exists() for path in before)  # even if it were killed here
        if len(done) == after:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(SystemExit, match="130"):
        run(other, image, "--spray", "c", "--scale", 1)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing_new(brightest_band, tmp_path, monkeypatch, stop):
    model, image, out = brightest_band(), write(tmp_path / "a.tif", field(), **PLACE), tmp_path / "out"
    run(model, image)
    before, during = {path: path.read_bytes() for path in out.iterdir()}, []

    def interrupt(self, x):
        during.extend(path for path in out.rglob("*") if path not in before)
        signal.raise_signal(stop)

    monkeypatch.setattr(OnnxModel, "__call__", interrupt)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore Ctrl-C
    with pytest.raises(SystemExit, match="130"):
        run(model, image)
    signal.signal(signal.SIGINT, inherited)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    # This is what a power cut would leave.
    assert during and all(path.relative_to(out).parts[0].startswith(".partial-") for path in during)


@pytest.mark.parametrize("room", [0.01, 0.5, 0.98])
def test_a_full_disk_leaves_no_map(brightest_band, tmp_path, capsys, monkeypatch, room):
    resource = pytest.importorskip("resource")
    model, image = brightest_band(tile=256), write(tmp_path / "a.tif", field(height=300, width=2100))
    monkeypatch.setattr(overlay, "SIDE", 8)
    run(model, image)
    size = (tmp_path / "out").rename(tmp_path / "first").joinpath("a_classes.tif").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(SystemExit):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(size * room), limits[1]))
            run(model, image, "--quiet")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk full" in capsys.readouterr().err
    assert not os.listdir(tmp_path / "out")


def test_class_names_stay_text(brightest_band, tmp_path):
    names = ["=1+1", 'maïs, "doux"', "<weed> & co"]
    run(brightest_band(classes=names), write(tmp_path / "a.png", field()))
    assert [row["class"] for row in cover_of(tmp_path / "out/a_cover.csv")] == ["'=1+1", *names[1:]]
    assert [name.text for name in ElementTree.parse(tmp_path / "out/a_classes.tif.aux.xml").iter("Category")] == names


def test_a_real_scene_keeps_its_place_and_border(brightest_band, tmp_path, real_data):
    image = tmp_path / "scene.tif"
    image.symlink_to(real_data / "geotiff/RGB.byte.tif")
    classes = run(brightest_band(tile=256), image)
    with rasterio.open(image) as scene, rasterio.open(tmp_path / "out/scene_classes.tif") as result:
        assert (result.crs, result.transform) == (scene.crs, scene.transform)
        assert (result.dataset_mask() == scene.dataset_mask()).all()
        assert (classes == scene.read().argmax(0))[classes != 255].all()
