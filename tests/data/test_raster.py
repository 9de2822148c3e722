"""The one reader, on synthetic images."""

from contextlib import nullcontext

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp

from seafec.data import raster as reader
from seafec.data.bands import band_name, match_bands
from seafec.data.images import list_images, read_photo
from seafec.data.raster import open_raster
from tests.rasters import PLACE, noise, turned, write

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def read(path, nodata=None):
    with open_raster(path, nodata) as raster:
        return raster.read()


@st.composite
def files(draw):
    suffix = draw(st.sampled_from(["tif", "tif", "png", "webp", "jp2"]))
    dtype = draw(st.sampled_from(["uint8", "uint16", "float32"][: {"tif": 3, "webp": 1}.get(suffix, 2)]))
    bands = draw(st.integers(1, 7) if suffix == "tif" else st.sampled_from([3] if suffix == "webp" else [1, 3, 4]))
    options = {"webp": {"lossless": True}, "jp2": {"reversible": True, "quality": 100}}.get(suffix, {})
    if suffix == "tif":
        choices = {"interleave": ["band", "pixel"], "compress": ["none", "lzw"], "tiled": [False, True]}
        choices |= {"bigtiff": ["yes", "no"], "endianness": ["little", "big"]}
        options = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
    return suffix, dtype, bands, options


@settings(max_examples=120)
@given(files(), st.integers(1, 8), st.integers(0, 20), st.integers(0, 30))
def test_any_file_reads_as_it_was_saved_whole_or_in_windows(tmp_path_factory, file, orientation, top, left):
    suffix, dtype, bands, options = file
    pixels, path = noise(bands, dtype), tmp_path_factory.mktemp("any") / f"a.{suffix}"
    turned(path, pixels, 1 if suffix == "jp2" else orientation, **options)
    with open_raster(path) as raster:
        whole, valid = raster.read()
        window, _ = raster.read(slice(top, top + 9), slice(left, left + 99))
    assert whole.dtype == dtype and valid.all()
    np.testing.assert_array_equal(whole, pixels)
    np.testing.assert_array_equal(window, pixels[:, top : top + 9, left:])


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_what_a_viewer_shows(tmp_path, mode, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise().transpose(1, 2, 0)).convert(mode).save(tmp_path / "a.jpg", exif=exif)
    shown = ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).convert("RGB")
    rounding = mode == "CMYK"  # each library converts those in its own way
    assert np.abs(read_photo(tmp_path / "a.jpg").astype(int) - shown).max() <= rounding


@pytest.mark.parametrize("held_whole", [2**26, 0])
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("zeros", [(0.5, 1), (0.95, 1), (0.4, 0.6)])
def test_a_jpeg_with_a_stretch_of_zeros_is_refused(tmp_path, monkeypatch, held_whole, progressive, zeros):
    monkeypatch.setattr(reader, "WHOLE_PIXELS", held_whole)
    path = tmp_path / "a.jpg"
    Image.fromarray(noise(shape=(200, 300)).transpose(1, 2, 0)).save(path, progressive=progressive)
    assert read_photo(path).shape == (200, 300, 3)
    data = np.fromfile(path, np.uint8)
    data[int(zeros[0] * len(data)) : int(zeros[1] * len(data))] = 0
    data.tofile(path)
    with pytest.raises(ValueError, match=r"a\.jpg cannot be read"):
        read_photo(path)


@pytest.mark.parametrize("quirk", ["trailer", "padding", "scan header"])
def test_a_camera_s_harmless_quirks_pass(tmp_path, quirk):
    path = tmp_path / "a.jpg"
    Image.fromarray(noise().transpose(1, 2, 0)).save(path, subsampling=0)
    data, expected = path.read_bytes(), read_photo(path)
    scan = data.index(b"\xff\xda")
    changed = {
        "trailer": data + bytes(999),
        "padding": data[:scan] + bytes(3) + data[scan:],
        "scan header": data[: scan + 12] + b"\0" + data[scan + 13 :],
    }
    path.write_bytes(changed[quirk])
    assert np.abs(read_photo(path).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [(noise(5), "5 unnamed bands"), (noise(4), "4 bands"), (noise(3, "uint16") // 16, "values from")],
)
def test_read_photo_refuses_to_lose_bands_or_levels(tmp_path, pixels, cause):
    with pytest.raises(ValueError, match=cause):
        read_photo(write(tmp_path / "a.tif", pixels))


def test_read_photo_follows_the_stated_depth_and_band_order(tmp_path):
    pixels = noise()
    twelve = np.rint(pixels[::-1] * (4095 / 255)).astype("uint16")
    path = write(tmp_path / "a.tif", twelve, names=["B", "G", "R"], nbits=12, interleave="band")
    np.testing.assert_array_equal(read_photo(path), pixels.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("name", "mode", "frames"),
    [("a.bmp", "RGBA", 1), ("a.tif", "PA", 1), ("a.tga", "LA", 1), ("a.gif", "P", 2), ("a.webp", "RGB", 2)],
)
def test_pictures_that_gdal_misreads_are_what_a_viewer_shows(tmp_path, name, mode, frames):
    image = Image.fromarray(noise().transpose(1, 2, 0)).convert(mode)
    image.save(tmp_path / name, **{"save_all": True, "append_images": [image.rotate(90)]} if frames > 1 else {})
    with Image.open(tmp_path / name) as shown:
        np.testing.assert_array_equal(read_photo(tmp_path / name), shown.convert("RGB"))


def test_a_cut_out_that_is_all_but_opaque_is_a_photo(tmp_path):
    pixels = noise(4)
    pixels[3], pixels[3, :5] = 252 + pixels[3] % 4, 0
    np.testing.assert_array_equal(read_photo(write(tmp_path / "a.png", pixels)), pixels[:3].transpose(1, 2, 0))


def test_pages_are_not_taken_for_one_band(tmp_path):
    first, *others = map(Image.fromarray, noise(5))
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    with pytest.raises(ValueError, match="several pages"):
        read(tmp_path / "a.tif")
    first.save(tmp_path / "a.tif", save_all=True, append_images=[first.resize((8, 8))])
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[0][0], first)


@pytest.mark.parametrize("suffix", ["avif", "JXL", "dng", "rw2", "psd"])
def test_images_that_cannot_be_read_are_listed_and_named(tmp_path, suffix):
    write(tmp_path / "a.tif", noise()).rename(tmp_path / f"a.{suffix}")
    with pytest.raises(ValueError, match=rf"a\.{suffix} cannot be read.*Convert"):
        read_photo(*list_images(tmp_path))


@pytest.mark.parametrize("how", ["tag", "tag for each band", "argument"])
@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 0), ("uint8", 255), ("uint16", 0), ("uint16", 65535), ("float32", 0), ("float32", 1)]
)
def test_one_dark_or_saturated_band_is_not_missing(tmp_path, dtype, value, how):
    pixels = noise(5, dtype)
    pixels[:, :4], pixels[2, 9] = value, value
    options = {"tag": {"nodata": value}, "tag for each band": {"tags": {"NODATA_VALUES": " ".join([str(value)] * 5)}}}
    with open_raster(
        write(tmp_path / "a.tif", pixels, **options.get(how, {})), value if how == "argument" else None
    ) as r:
        assert np.flatnonzero(~r.read()[1].all(1)).tolist() == [0, 1, 2, 3]
        r.choose([""], dtype, [3])
        assert np.flatnonzero(~r.read()[1].all(1)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("marker", [-10000, float(np.finfo("float32").min), float("nan")])
def test_a_marker_in_one_band_is_missing(tmp_path, marker):
    pixels = noise(5, "float32")
    pixels[3, 7, 8] = marker
    assert np.argwhere(~read(write(tmp_path / "a.tif", pixels, nodata=marker))[1]).tolist() == [[7, 8]]


@pytest.mark.parametrize(("value", "asks"), [(-10000, True), (0, False)])
def test_a_small_blank_corner_is_asked_about_only_if_it_cannot_be_ground(tmp_path, value, asks):
    pixels = noise(5, "float32", (200, 200))
    pixels[:, :16, :16] = value
    outcome = pytest.raises(ValueError, match="--nodata=-10000") if asks else nullcontext()
    with open_raster(write(tmp_path / "a.tif", pixels, **PLACE)) as raster, outcome:
        raster.check_whole()


def test_alpha_after_five_bands_and_a_transparent_colour(tmp_path):
    pixels = noise(6, "uint16")
    pixels[5], pixels[5, :3] = 65535, 0
    with rasterio.open(write(tmp_path / "a.tif", pixels), "r+") as dataset:
        dataset.colorinterp = [ColorInterp.gray, *[ColorInterp.undefined] * 4, ColorInterp.alpha]
    found, valid = read(tmp_path / "a.tif")
    assert len(found) == 5 and (valid == (pixels[5] > 0)).all()
    image = Image.new("RGB", (4, 1), (9, 8, 7))
    image.putpixel((1, 0), (9, 8, 0))
    image.save(tmp_path / "a.png", transparency=(9, 8, 7))
    assert read(tmp_path / "a.png")[1].tolist() == [[False, True, False, False]]


@pytest.mark.parametrize(
    ("found", "wanted", "places"),
    [
        ("Blue,Green,Red,Red edge,Near-Infrared", "nir,red,RE", [4, 2, 3]),
        ("Band 1 (Blue),G,red band", ",,", [2, 1, 0]),
        ("Band 1,Band 2", ",", [0, 1]),
        ("blue,green,red,", "red,green,blue,", [2, 1, 0, 3]),
        (",,", "red,green,blue", None),
        ("nir,red,green", ",,", None),
        ("red,red,nir", "red,nir", None),
    ],
)
def test_bands_match_by_name_or_not_at_all(found, wanted, places):
    assert match_bands(*([band_name(name) for name in text.split(",")] for text in (found, wanted))) == places


@pytest.mark.parametrize(
    ("place", "metres"),
    [
        (PLACE, 0.5),
        ({"crs": "EPSG:3857", "transform": rasterio.Affine(1, 0, 0, 0, -1, 8_399_738)}, 0.5),  # at 60 degrees north
        ({"crs": "EPSG:4326", "transform": rasterio.Affine(1e-6, 0, 9, 0, -1e-6, 0)}, 0.111),
        ({"crs": "EPSG:2263", "transform": rasterio.Affine(1, 0, 1e6, 0, -1, 2e5)}, 0.3048),  # in feet
    ],
)
def test_the_resolution_is_in_metres_on_the_ground(tmp_path, place, metres):
    with open_raster(write(tmp_path / "a.tif", noise(), **place)) as raster:
        assert raster.resolution == pytest.approx(metres, rel=0.003)
