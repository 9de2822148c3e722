import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from seafec.data.masks import IGNORE, Legend, MaskError, listed_pairs, pair_files, read_masks

TRUTH = np.zeros((40, 48), np.uint8)
TRUTH[4:20, 6:22], TRUTH[22:36, 20:44] = 1, 2
WEED = (TRUTH == 2).astype(np.uint8)
COLOURS = np.array([(0, 0, 0), (0, 255, 0), (255, 0, 0)], np.uint8)
BY_COLOUR = {"soil": 0, "crop": (0, 255, 0), "weed": "#FF0000"}


def picture(array):
    return Image.fromarray(array)


def palette(indices, colours):
    image = picture(indices)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def rgba(colours, alpha):
    return picture(np.dstack([colours, np.broadcast_to(alpha, TRUTH.shape)]).astype(np.uint8))


def orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


@pytest.fixture
def save(tmp_path):
    def save(*masks, extension="png", **options):
        for folder in "images", "masks":
            (tmp_path / folder).mkdir(exist_ok=True)
        for number, mask in enumerate(masks):
            Image.new("RGB", TRUTH.shape[::-1]).save(tmp_path / f"images/{number}.jpg")
            mask.save(tmp_path / f"masks/{number}.{extension}", **options)
        return tmp_path / "images", tmp_path / "masks"

    return save


def first_mask(folders, *args, **kwargs):
    found = read_masks(*folders, *args, **kwargs)
    return found.legend.read(found.pairs[0].mask)


FORMS = {
    "index": (picture(TRUTH), TRUTH),
    "index in RGB": (picture(TRUTH).convert("RGB"), TRUTH),
    "grey levels": (picture(np.array([0, 128, 255], np.uint8)[TRUTH]), TRUTH),
    "colour": (picture(COLOURS[TRUTH]), TRUTH),
    "palette": (palette(TRUTH, [(0, 0, 0), (128, 0, 0), (0, 128, 0)]), TRUTH),
    "0/255": (picture(WEED * 255), WEED),
    "palette with white first": (palette(1 - WEED, [(255, 255, 255), (0, 0, 0)]), WEED),
    "palette with black last": (palette(2 - TRUTH, COLOURS[::-1]), TRUTH),
    "1-bit": (picture(WEED > 0), WEED),
    "16-bit": (picture(TRUTH.astype(np.uint16) * 300), TRUTH),
    "16-bit 0/65535": (picture(WEED.astype(np.uint16) * 65535), WEED),
    "grey and alpha": (picture(TRUTH).convert("LA"), TRUTH),
    "opaque RGBA": (rgba(COLOURS[TRUTH], 255), TRUTH),
    "layer on clear white": (rgba(np.where(TRUTH[..., None], COLOURS[TRUTH], 255), (TRUTH > 0) * 128), TRUTH),
    "black on clear": (rgba(COLOURS[0 * TRUTH], WEED * 255), WEED),
}


@pytest.mark.parametrize("extension", ["png", "tif"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_labels(save, form, extension):
    image, expected = FORMS[form]
    folders = save(image, extension=extension)
    np.testing.assert_array_equal(first_mask(folders), expected)
    np.testing.assert_array_equal(first_mask(folders, read_masks(*folders).legend.entries), expected)


@given(st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=2, max_size=6, unique=True), st.integers(0, 99))
def test_any_named_colours_come_back_in_the_order_given(tmp_path_factory, colours, seed):
    truth = np.random.default_rng(seed).integers(len(colours), size=(9, 7))
    path = tmp_path_factory.mktemp("mask") / "mask.png"
    picture(np.array(colours, np.uint8)[truth]).save(path)
    legend = Legend.named({f"class {index}": colour for index, colour in enumerate(colours)})
    np.testing.assert_array_equal(legend.read(path), truth)


def test_classes_are_printed_with_their_shares(save):
    lines = str(read_masks(*save(picture(COLOURS[TRUTH])), BY_COLOUR)).splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["0", "soil", "69.17%", "0"],
        ["1", "crop", "13.33%", "0,255,0"],
        ["2", "weed", "17.50%", "255,0,0"],
    ]


def test_weed_against_the_rest_keeps_ignored_pixels(save):
    mask = TRUTH.copy()
    mask[:2] = 255
    found = read_masks(*save(picture(mask)), ["soil=0", "crop=1", "dock=2", "ignore=255"], against_rest=["dock"])
    expected = np.where(mask == 255, IGNORE, WEED)
    assert found.legend.names == ("rest", "weed")
    np.testing.assert_array_equal(found.legend.read(found.pairs[0].mask), expected)
    np.testing.assert_array_equal(found.pixels, np.bincount(expected.ravel(), minlength=256))


@pytest.mark.parametrize("classes", [{"soil": 0, "plant": "1+2"}, ["soil=0", "plant=1", "plant=2"]])
def test_labels_merge_into_one_class(save, classes):
    np.testing.assert_array_equal(first_mask(save(picture(TRUTH)), classes), TRUTH > 0)


def test_255_beside_class_numbers_is_ignored(save):
    mask = TRUTH.copy()
    mask[:2] = 255
    voc = np.zeros((256, 3))
    voc[1], voc[2], voc[255] = (128, 0, 0), (0, 128, 0), (224, 224, 192)
    for image in picture(mask), palette(mask, voc):
        np.testing.assert_array_equal(first_mask(save(image)), mask)


def test_palettes_go_by_colour_when_their_order_differs(save):
    folders = save(palette(2 - TRUTH, COLOURS[::-1]), palette(TRUTH, COLOURS))
    np.testing.assert_array_equal(first_mask(folders), TRUTH)
    with pytest.raises(MaskError, match="indices are not classes"):
        read_masks(*folders, {"soil": 0, "crop": 1, "weed": 2})


@pytest.mark.parametrize("colours", [COLOURS, np.zeros((3, 3))])
def test_palettes_can_be_named_by_index(save, colours):
    folders = save(palette(TRUTH, colours))
    np.testing.assert_array_equal(first_mask(folders, {"weed": 2, "crop": 1, "soil": 0}), 2 - TRUTH)


def test_0_is_not_guessed_where_it_may_be_black_or_an_index(save):
    with pytest.raises(MaskError, match="0 could mean either"):
        read_masks(*save(FORMS["palette with white first"][0]), ["soil=0", "weed=1"])


def test_palette_indices_of_one_colour_are_not_merged_silently(save):
    with pytest.raises(MaskError, match=r"0\.png gives several palette indices"):
        read_masks(*save(palette(TRUTH, COLOURS[[0, 2, 2]])))


@pytest.mark.parametrize("other", [WEED * 255, COLOURS[2 * WEED], WEED.astype(np.uint16) * 65535])
def test_one_class_saved_in_two_ways_is_refused(save, other):
    with pytest.raises(MaskError, match=r"1\.png marks with .*0\.png with 1"):
        read_masks(*save(picture(WEED), picture(other)))


@pytest.mark.parametrize("classes", [None, BY_COLOUR])
@pytest.mark.parametrize(
    ("damage", "extension", "cause"),
    [
        (lambda image: image, "jpg", "JPEG"),
        (lambda image: image.filter(ImageFilter.GaussianBlur(1)), "png", "blurred"),
        (lambda image: image.resize((24, 20)).resize(image.size, Image.Resampling.BILINEAR), "png", "blurred"),
    ],
)
def test_damaged_masks_are_refused_unless_snapped(save, damage, extension, cause, classes):
    folders = save(damage(picture(COLOURS[TRUTH])), extension=extension)
    with pytest.raises(MaskError, match=rf"0\.{extension}.*{cause}"):
        read_masks(*folders, classes)
    assert (first_mask(folders, BY_COLOUR, snap=True) == TRUTH).mean() > 0.99


@pytest.mark.parametrize("snap", [False, True])
def test_an_unknown_colour_is_named_with_its_file(save, snap):
    stray = COLOURS[TRUTH]
    stray[2:12, 30:40] = (0, 0, 255)
    with pytest.raises(MaskError, match=r"1\.png has unknown colours or values: 0,0,255 \(first at x=30, y=2\)"):
        read_masks(*save(picture(COLOURS[TRUTH]), picture(stray)), BY_COLOUR, snap=snap)


def test_masks_of_255_are_not_taken_for_ignored_pixels(save):
    with pytest.raises(MaskError, match="unknown colours or values: 255"):
        read_masks(*save(picture(WEED * 255)), {"soil": 0, "weed": 1})


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (["soil", "weed"], {}, "NAME=LABEL"),
        ({"weed": 1}, {}, "the background among them"),
        ({"soil": 0, "weed": "#000000"}, {}, "both 'soil' and 'weed'"),
        ({"soil": 0, "weed": (300, 0, 0)}, {}, "not a label"),
        ({"soil": 0, "weed": "1+2"}, {"snap": True}, "too close"),
        (None, {"snap": True}, "named"),
        (None, {"against_rest": ["dock"]}, "no class 'dock'"),
    ],
)
def test_bad_classes(save, classes, options, message):
    with pytest.raises(MaskError, match=message):
        read_masks(*save(picture(TRUTH)), classes, **options)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (TRUTH[:30], r"0\.tif is 48x30, and .*0\.jpg is 48x40"),
        (0 * TRUTH, "Every mask holds only 0"),
        (TRUTH / np.float32(2), "not whole numbers"),
    ],
)
def test_bad_masks(save, mask, message):
    with pytest.raises(MaskError, match=message):
        read_masks(*save(picture(mask), extension="tif"))


def test_16_bit_colour_is_not_read_as_zeros(save):
    folders = save(picture(TRUTH))
    cv2.imwrite(str(folders[1] / "0.png"), np.dstack([TRUTH] * 3).astype(np.uint16))
    with pytest.raises(MaskError, match="16 bits in each"):
        read_masks(*folders, {"soil": 0, "crop": 1, "weed": 2})


@pytest.mark.parametrize("name", ["images/0.jpg", "masks/0.png"])
def test_a_file_truncated_since_the_last_check_is_named(save, tmp_path, name):
    folders = save(picture(TRUTH))
    read_masks(*folders)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    with pytest.raises(MaskError, match=f"{name} cannot be read"):
        read_masks(*folders)


def test_exif_turns_photos_and_masks(save):
    images, masks = save(picture(np.rot90(TRUTH)), exif=orientation(6))
    Image.new("RGB", TRUTH.shape).save(images / "0.jpg", exif=orientation(6))
    np.testing.assert_array_equal(first_mask((images, masks)), TRUTH)
    assert "1 of the photos turned" in str(read_masks(images, masks))
    picture(np.rot90(TRUTH)).save(masks / "0.png")
    with pytest.raises(MaskError, match="before that turn"):
        read_masks(images, masks)


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    "names",
    [
        {"IMG_1.JPG": "img_1_mask.png", "IMG_10.jpeg": "IMG_10_Mask.PNG"},
        {"001_image.png": "001_annotation.png", "002_image.jpg": "002_annotation.png"},
        {"a.rf.1.jpg": "a.rf.1.jpg.png", "a.rf.2.jpg": "a.rf.2.png"},
        {"ulm_1_leftImg.png": "ulm_1_gtFine_color.png", "bonn_1_leftImg.png": "bonn_1_gtFine_color.png"},
        {"img1.jpg": "mask1.png", "img2.jpg": "label2.png"},
        {"train/1.jpg": "Train/1.png", "val/1.jpg": "val/1.png"},
        {"monday/1.jpg": "1.png", "tuesday/2.jpg": "2.png"},
        {"1-11.jpg": "1-11_m.png", "11-1.jpg": "11-1_m.png"},
        {"caf\u00e9.jpg": "cafe\u0301.png"},
    ],
)
def test_pairing(tmp_path, names):
    images = touch(tmp_path / "a", [*names, "._x.jpg", "Thumbs.db", "__MACOSX/x.jpg"])
    masks = touch(tmp_path / "b", [*names.values(), "001_annotation.yaml"])
    assert dict(pair_files(images, masks)) == {images / photo: masks / mask for photo, mask in names.items()}


@pytest.mark.parametrize(
    ("photo", "mask", "masks"),
    [("1.jpg", "1_mask.png", "."), ("1.jpg", "truth/1.png", "truth"), ("val/images/1.jpg", "val/masks/1.png", ".")],
)
def test_masks_among_the_photos(tmp_path, photo, mask, masks):
    touch(tmp_path, [photo, mask])
    assert pair_files(tmp_path, tmp_path / masks) == [(tmp_path / photo, tmp_path / mask)]


@pytest.mark.parametrize(
    ("photos", "masks", "message"),
    [
        (["1.jpg", "2.jpg"], ["1_mask.png"], r"2\.jpg has no mask"),
        (["1.jpg"], ["1.png", "3.png"], r"3\.png has no photo"),
        (["1.jpg", "1.png"], ["1.png"], r"1\.jpg and .*1\.png match the same mask"),
        (["2023_1.jpg", "2023_2.jpg"], ["2024_1.png", "2024_2.png"], "has no mask"),
        (["train/1.jpg", "train/2.jpg"], ["test/1.png", "test/2.png"], "has no mask"),
        (["1.jpg"], ["notes.txt"], "holds no masks"),
    ],
)
def test_unpaired_files(tmp_path, photos, masks, message):
    with pytest.raises(MaskError, match=message):
        pair_files(touch(tmp_path / "a", photos), touch(tmp_path / "b", masks))


def test_lists_of_photos(tmp_path):
    names = ["x/1.jpg", "y/1.jpg", "y/a.b.JPG", "y/c.jpg"]
    images, listing = touch(tmp_path / "a", names), tmp_path / "train.txt"
    pairs = pair_files(images, touch(tmp_path / "b", names))
    listing.write_bytes(b"\xef\xbb\xbfy\\1.jpg\r\n\r\n A.b \r\n")
    assert listed_pairs(pairs, images, listing) == pairs[1:3]
    listing.write_text("c\n1\n")
    with pytest.raises(MaskError, match="line 2: '1' names 2 photos"):
        listed_pairs(pairs, images, listing)


@pytest.mark.parametrize(
    ("images", "masks", "count", "shares"),
    [
        ("cwfid/images", "cwfid/annotations", 48, [93.1, 1.5, 5.5]),
        ("growingsoy/labeled", "growingsoy/masks", 90, [76.9, 1.9, 21.2]),
        ("carrot-weed/Images", "carrot-weed/Weed_Plant_Masks", 28, [85.4, 6.6, 8.0]),
    ],
)
def test_real_sets_load_as_they_are(real_data, images, masks, count, shares):
    found = read_masks(real_data / images, real_data / masks)
    assert len(found.pairs) == count
    assert 100 * found.pixels[:3] / found.pixels.sum() == pytest.approx(shares, abs=0.1)
