import mmcv.transforms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmseg.datasets.transforms import LoadAnnotations
from mmseg.registry import DATASETS
from PIL import Image

from seafec.data.masks import MaskError
from seafec.integrations.mmseg import GridDistortion, Rescale
from tests.mmseg_adapter import tiny

LOAD = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}]


def dataset(root, **options):
    prefix = {"img_path": "images/train", "seg_map_path": "masks/train"}
    config = {"type": "MaskFolderDataset", "data_root": str(root), "data_prefix": prefix, "classes": tiny.CLASSES}
    return DATASETS.build({**config, "pipeline": LOAD, **options})


def labels_seen_in(bgr):
    """The synthetic photos show each class's colour."""
    return (bgr[..., 2] > 100) + 2 * (bgr[..., 1] > 100)


def test_colour_masks_become_the_classes_in_order(field):
    data = dataset(field)
    assert data.metainfo["classes"] == ("soil", "weed", "crop")
    assert data.metainfo["palette"] == tiny.COLOURS.tolist()
    np.testing.assert_array_equal(data[1]["gt_seg_map"], labels_seen_in(data[1]["img"]))


@pytest.mark.parametrize("loader", [{}, {"to_float32": True}], ids=["ours", "mmcv's"])
def test_masks_of_255_on_a_turned_photo(tmp_path, loader):
    tiny.write_field(tmp_path, [("train", 1)])
    exif, weed = Image.Exif(), np.zeros((32, 48), np.uint8)
    exif[0x0112], weed[:16, :16] = 3, 255
    (tmp_path / "images/train/train0.png").unlink()
    Image.fromarray(weed[::-1, ::-1]).save(tmp_path / "images/train/train0.JPG", exif=exif)
    Image.fromarray(weed).save(tmp_path / "masks/train/train0_mask.png")
    sample = dataset(tmp_path, classes=["soil=0", "weed=255"], pipeline=[LOAD[0] | loader, LOAD[1]])[0]
    np.testing.assert_array_equal(sample["gt_seg_map"], weed // 255)
    np.testing.assert_array_equal(sample["img"][..., 0] > 128, weed > 0)


class Subclass(LoadAnnotations):
    pass


@pytest.mark.parametrize(
    "step",
    [
        {"type": "mmseg.LoadAnnotations"},
        {"type": LoadAnnotations},
        {"type": "mmcv.LoadAnnotations", "with_bbox": False, "with_label": False, "with_seg": True},
        Subclass(),
        mmcv.transforms.Compose([LoadAnnotations()]),
        {"type": "RandomApply", "prob": 1, "transforms": [{"type": "RandomChoice", "transforms": [[LOAD[1]]]}]},
    ],
)
def test_the_legend_applies_however_the_loader_is_spelled_or_nested(field, step):
    sample = dataset(field, pipeline=[LOAD[0], step])[0]
    np.testing.assert_array_equal(sample["gt_seg_map"], labels_seen_in(sample["img"]))


def test_the_legend_applies_under_test_time_augmentation(field):
    flips = [{"type": "RandomFlip", "prob": prob} for prob in (0.0, 1.0)]
    views = dataset(field, pipeline=[LOAD[0], {"type": "TestTimeAug", "transforms": [flips, [LOAD[1]]]}])[0]
    for mask in views["gt_seg_map"]:
        np.testing.assert_array_equal(mask, labels_seen_in(views["img"][0]))


def test_a_loader_that_cannot_be_seen_fails(field):
    with pytest.raises(KeyError, match="seg_map_path"):
        dataset(field, pipeline=[LOAD[0], lambda results: LoadAnnotations()(results)])[0]


def test_ann_file_chooses_photos(field, tmp_path):
    (tmp_path / "some.txt").write_text("train3\ntrain1\n")
    data = dataset(field, ann_file=str(tmp_path / "some.txt"))
    assert [data[i]["img_path"][-10:] for i in range(len(data))] == ["train1.png", "train3.png"]


def test_patches_cover_the_photo_and_are_filtered_by_weed(field):
    every, weedy = (list(dataset(field, patches={"size": 32, "min_weed": share})) for share in (0, 0.03))
    assert len(every) == 4 * 3 * 3
    np.testing.assert_array_equal(every[8]["img"], dataset(field)[0]["img"][-32:, -32:])
    assert 0 < len(weedy) == sum((patch["gt_seg_map"] == 1).mean() >= 0.03 for patch in every) < len(every)
    for patch in weedy:
        np.testing.assert_array_equal(patch["gt_seg_map"], labels_seen_in(patch["img"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": None}, r"(?s)Name the classes.*% +255,0,0"),
        ({"classes": {"soil": 0, "weed": 1}}, "as a list"),
        ({"classes": ["soil=0", "weed=255,0,0"]}, r"train0_mask\.png has unknown colours or values: 0,255,0"),
        ({"reduce_zero_label": True}, "ignore=0"),
        ({"pipeline": [LOAD[0], LOAD[1] | {"reduce_zero_label": True}]}, "ignore=0"),
        (
            {"pipeline": [LOAD[0], {"type": "Compose", "transforms": [LOAD[1] | {"reduce_zero_label": True}]}]},
            "ignore=0",
        ),
        ({"part": "train"}, "A mosaic, and nothing else"),
        ({"patches": {"size": 64, "min_weed": 0.9}}, "No patch"),
        ({"patches": {"size": 64}, "test_mode": True}, "for training"),
    ],
)
def test_settings_that_would_give_wrong_labels(field, options, message):
    with pytest.raises(MaskError, match=message):
        dataset(field, **options)


@given(st.sampled_from([GridDistortion(prob=1), Rescale((0.3, 2.0))]), st.integers(0, 1000))
def test_transforms_move_photo_and_mask_together(transform, seed):
    np.random.seed(seed)
    labels = np.random.randint(2, size=(5, 6), dtype=np.uint8).repeat(20, 0).repeat(20, 1) * 255
    out = transform({"img": np.dstack([labels] * 3), "gt_seg_map": labels, "seg_fields": ["gt_seg_map"]})
    assert set(np.unique(out["gt_seg_map"])) <= {0, 255}
    assert not np.array_equal(out["gt_seg_map"], labels)
    assert ((out["img"][..., 0] > 127) == (out["gt_seg_map"] > 0)).mean() > 0.97
