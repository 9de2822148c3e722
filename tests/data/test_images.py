import numpy as np
import pytest
from PIL import Image

from seafec.data.images import list_images, read_photo

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = RGB[..., 0]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (RGB, RGB),
        (np.dstack([RGB, (GREY > 50) * np.uint8(255)]), RGB),
        (GREY, np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)),
        (GREY > 127, np.dstack([(GREY > 127) * 255] * 3)),
    ],
    ids=["rgb", "rgba", "grey", "16-bit", "1-bit"],
)
def test_every_mode_reads_as_rgb(tmp_path, suffix, pixels, expected):
    Image.fromarray(pixels).save(tmp_path / f"a{suffix}")
    photo = read_photo(tmp_path / f"a{suffix}")
    assert photo.dtype == np.uint8
    np.testing.assert_array_equal(photo, expected)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(RGB, turns)).save(tmp_path / f"a{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read_photo(tmp_path / f"a{suffix}"), RGB)


def test_a_palette_is_read_by_colour(tmp_path):
    image = Image.fromarray(GREY % 2)
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.save(tmp_path / "a.png", transparency=bytes([10, 200]))
    np.testing.assert_array_equal(read_photo(tmp_path / "a.png")[..., 0], GREY % 2 * 255)


def test_floats_are_read_from_zero_to_one_and_otherwise_refused(tmp_path):
    Image.fromarray(GREY.astype(np.float32) / 255).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_photo(tmp_path / "a.tif")[..., 0], GREY)
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif holds values"):
        read_photo(tmp_path / "a.tif")


@pytest.mark.parametrize("kept", [0, 20, 700])
def test_a_cut_off_file_is_named(tmp_path, kept):
    path = tmp_path / "cut.jpg"
    Image.fromarray(np.tile(RGB, (9, 9, 1))).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.jpg cannot be read"):
        read_photo(path)


def test_listing_skips_clutter_follows_links_and_keeps_what_must_be_refused(tmp_path):
    names = ["b/2.JPG", "b/1.jpeg", "a.PNG", "b/._1.jpeg", ".cache/x.png", "__MACOSX/x.jpg", "b/Thumbs.db", "c.HEIC"]
    root = tmp_path / ".hidden parent"
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "b/loop").symlink_to(root)
    (root / "link").symlink_to(root / "b")
    found = [path.relative_to(root).as_posix() for path in list_images(root)]
    assert found == ["a.PNG", "b/1.jpeg", "b/2.JPG", "c.HEIC", "link/1.jpeg", "link/2.JPG"]
    with pytest.raises(ValueError, match="Convert it to JPEG"):
        read_photo(root / "c.HEIC")
