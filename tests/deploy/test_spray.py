"""Spray maps of synthetic fields, against shapely's distances."""

import numpy as np
import pyogrio
import pytest
import rasterio.warp
import scipy.ndimage
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.transform import Affine

from seafec.deploy import spray
from tests.deploy.test_segment import refusal, run
from tests.rasters import PLACE, write

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def cells_in(path):
    meta, _, geometry, _ = pyogrio.raw.read(path)
    return meta["crs"], shapely.from_wkb(geometry)


@settings(max_examples=60)
@given(
    st.integers(0, 999),
    st.sampled_from([(0.1, 0.1), (0.07, 0.11)]),
    st.sampled_from([0.13, 0.3, 0.5]),
    st.sampled_from([0, 0.05, 0.3, 0.83]),
    st.sampled_from([0, 0.3, 0.55]),
)
def test_a_cell_is_sprayed_if_a_large_enough_patch_is_near(tmp_path_factory, seed, pixel, cell, buffer, least):
    random = np.random.default_rng(seed)
    classes = (scipy.ndimage.gaussian_filter(random.normal(size=(37, 45)), 1.2) > 0.4) * random.integers(1, 3, (37, 45))
    classes[:12, :9] = 255
    path = write(tmp_path_factory.mktemp("map") / "a.tif", classes[None].astype(np.uint8))
    labels, _ = scipy.ndimage.label((classes == 1) | (classes == 2), np.ones((3, 3)))
    for rows, columns in (boxes := scipy.ndimage.find_objects(labels)):
        if max((columns.stop - columns.start) * pixel[0], (rows.stop - rows.start) * pixel[1]) < least - 1e-9:
            labels[labels == boxes.index((rows, columns)) + 1] = 0
    y, x = np.nonzero(labels)
    plants = shapely.union_all(shapely.box(x * pixel[0], y * pixel[1], (x + 1) * pixel[0], (y + 1) * pixel[1]))
    grid = int(np.ceil(37 * pixel[1] / cell)), int(np.ceil(45 * pixel[0] / cell))
    y, x = np.indices(grid) * cell
    near = shapely.distance(plants, shapely.box(x + 1e-5, y + 1e-5, x + cell - 1e-5, y + cell - 1e-5)) <= buffer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spray, "BLOCK", 16)  # so that patches cross the seams
        chosen, field = spray.Spray([1, 2], cell, buffer, least).choose_cells(path, pixel, grid)
    assert field.sum() == (classes != 255).sum()
    np.testing.assert_array_equal(chosen, near & (field > 0))


def weedy_field():
    """Soil, but for a weed of 1 x 1.5 m and a speck, in the pixels of `PLACE`. A fifth has no data."""
    pixels = np.zeros((3, 40, 50), np.uint8)
    pixels[0, :, :40], pixels[2, 9:11, 13:16], pixels[2, 30, 30] = 90, 200, 200
    return pixels


def test_the_command_writes_both_files_and_prints_the_share(brightest_band, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(spray, "CHUNK", 1)
    image = write(tmp_path / "a.tif", weedy_field(), nodata=0, **PLACE)
    run(brightest_band(resolution=0.5), image, "--spray", "weed", "--cell", 2, "--buffer", 0.1, "--min-patch", 1)
    assert "Spray 2.00% of the field, 8.01 m2 in 2 cells" in capsys.readouterr().out  # UTM's metres are 0.04% long
    expected = shapely.box(500_006, 4_999_994, 500_010, 4_999_996)
    crs, cells = cells_in(tmp_path / "out/a_spray.gpkg")
    assert crs == PLACE["crs"] and len(cells) == 2 and shapely.union_all(cells).equals(expected)
    crs, cells = cells_in(tmp_path / "out/a_spray.shp")
    assert crs == "EPSG:4326" and len(cells) == 2
    back = shapely.geometry.shape(rasterio.warp.transform_geom(crs, PLACE["crs"], shapely.union_all(cells)))
    assert back.bounds == pytest.approx(expected.bounds, abs=1e-3)

    run(brightest_band(resolution=0.5), image)
    assert "from an earlier run" in capsys.readouterr().out
    run(brightest_band(resolution=0.5), image, "--spray", "crop")
    assert "Spray 0.00%" in capsys.readouterr().out
    assert [len(cells_in(tmp_path / f"out/a_spray.{suffix}")[1]) for suffix in ("gpkg", "shp")] == [0, 0]


def test_cells_are_metres_on_a_map_in_degrees(brightest_band, tmp_path):
    image = write(
        tmp_path / "a.tif", weedy_field(), nodata=0, crs="EPSG:4326", transform=Affine(4e-6, 0, 9, 0, -4e-6, 60)
    )
    run(brightest_band(resolution=0.5), image, "--spray", "weed", "--cell", 2, "--scale", 1)
    crs, cells = cells_in(tmp_path / "out/a_spray.shp")
    left, bottom, right, top = rasterio.warp.transform_bounds(crs, PLACE["crs"], *cells[0].bounds)
    assert (right - left, top - bottom) == pytest.approx((2, 2), rel=0.002)


@pytest.mark.parametrize(
    ("place", "options", "cause"),
    [
        ({}, ["--spray", "weed"], "not georeferenced"),
        (PLACE, ["--spray", "dock"], "soil, crop, weed"),
        (PLACE, ["--cell", 2], "needs --spray"),
        (PLACE, ["--spray", "weed", "--cell", 0.1], "at least a pixel"),
        (PLACE, ["--spray", "weed", "--buffer", -1], "--buffer must be"),
        (PLACE, ["--spray", "weed", "--min-patch", "nan"], "--min-patch must be"),
    ],
)
def test_maps_that_cannot_be_made(brightest_band, tmp_path, capsys, place, options, cause):
    assert cause in refusal(
        capsys, brightest_band(resolution=0.5), write(tmp_path / "a.tif", weedy_field(), **place), *options
    )


def test_a_model_without_a_resolution_needs_a_scale(brightest_band, tmp_path, capsys):
    image = write(tmp_path / "a.tif", weedy_field(), nodata=0, **PLACE)
    assert "Give --scale" in refusal(capsys, brightest_band(), image, "--spray", "weed")
    run(brightest_band(), image, "--spray", "weed", "--scale", 1)
    assert len(cells_in(tmp_path / "out/a_spray.gpkg")[1]) == 5


@pytest.mark.parametrize("room", [40_000, 200_000])
def test_a_full_disk_leaves_no_spray_map(brightest_band, tmp_path, capsys, room):
    resource = pytest.importorskip("resource")
    model, image = brightest_band(resolution=0.5), write(tmp_path / "a.tif", weedy_field(), nodata=0, **PLACE)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        message = refusal(capsys, model, image, "--spray", "soil", "--cell", 0.5, "--quiet")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "spray map could not be written" in message
