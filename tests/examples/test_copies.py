import random
import shutil

import classify
import pytest
from classification.leaves import draw_leaf, write_leaves
from common.copies import copy_groups, count_copies, join_groups
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from seafec.data.images import list_images
from seafec.data.splits import Split, complete

EDITS = {
    "same.png": lambda photo: photo,
    "compressed.jpg": lambda photo: photo,
    "small.png": lambda photo: photo.resize((80, 70)),
    "bright.png": lambda photo: ImageEnhance.Brightness(photo).enhance(1.2),
    "grey.png": lambda photo: photo.convert("L"),
    **{f"{pose.name}.png": lambda photo, pose=pose: photo.transpose(pose) for pose in Image.Transpose},
}


def test_edited_copies_share_a_group_and_other_photos_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr("common.copies.BLOCK", 5)
    rng, paths = random.Random(0), []
    for leaf in range(4):
        photo = draw_leaf("blight", rng)
        for name, edit in EDITS.items():
            paths.append(tmp_path / f"{leaf}-{name}")
            edit(photo).save(paths[-1], quality=40)
    for colour in ("red", "green"):
        paths.append(tmp_path / f"{colour}.png")
        Image.new("RGB", (50, 50), colour).save(paths[-1])
    rng.shuffle(paths)
    groups = copy_groups(paths)
    assert len(set(groups)) == len({(path.name[0], group) for path, group in zip(paths, groups, strict=True)}) == 6


def test_joined_groups_chain():
    groups = join_groups("aabcd", "xyyzw")
    assert groups[0] == groups[1] == groups[2] and count_copies(groups) == 2


@given(st.lists(st.integers(0, 40), min_size=30, max_size=30), st.booleans())
def test_a_given_split_loses_its_leaks_and_no_test_photo(groups, lone):
    groups = [*range(100, 105), *groups]
    test = list(range(28, 35))
    parts = complete(Split(list(range(20)), [] if lone else list(range(20, 28)), test), 0, groups=groups)
    held = [{groups[index] for index in part} for part in parts]
    assert all(parts) and parts.test == test
    assert sum(map(len, held)) == len(set.union(*held)) == len(set(groups[:20] + groups[28 if lone else 20 :]))


@pytest.mark.parametrize("flags", [[], ["--folds", "3"]])
def test_classify_never_scores_a_copy_of_a_training_photo(tmp_path, monkeypatch, capsys, flags):
    write_leaves(tmp_path / "data", 6)
    for path in list_images(tmp_path / "data"):
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    found = []
    monkeypatch.setattr(classify, "sweep", lambda args, train, *_, **__: found.append(train.keywords["photos"].folders))
    classify.main(["--data", str(tmp_path / "data"), "--image-size", "32", "--out", str(tmp_path / "out"), *flags])
    assert "30 photos are copies" in capsys.readouterr().out
    (folders,) = found
    for seed in range(3):
        parts = folders.split(seed, 3 if flags else None)
        leaves = [{str(folders.paths[index]).replace(" (copy)", "") for index in part} for part in parts]
        assert sum(map(len, leaves)) == 30 and sum(map(len, parts)) == 60


def test_different_leaves_on_one_background_are_not_copies(real_data):
    assert count_copies(copy_groups(list_images(real_data / "coffee-lesions/images"))) == 0
