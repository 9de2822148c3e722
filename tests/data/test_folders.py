import pytest

from seafec.data.folders import read_class_folders


def make(root, *folders, count=10):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            (root / folder / f"{index}.{('jpg', 'JPG', 'png')[index % 3]}").touch()
    return root


@pytest.mark.parametrize("prefix", ["", "download/color/", "train/"])
def test_plain_classes_are_split_seven_two_one(tmp_path, prefix):
    make(tmp_path, f"{prefix}rust", f"{prefix}healthy/june", f"{prefix}.ipynb_checkpoints", "__MACOSX/rust")
    (tmp_path / "notes").mkdir()
    (tmp_path / "preview.png").touch()
    folders = read_class_folders(tmp_path)
    assert folders.classes == ["healthy", "rust"]
    assert folders.labels == [0] * 10 + [1] * 10
    assert [len(part) for part in folders.split(0)] == [14, 4, 2]
    assert "preview.png" in str(folders)


@pytest.mark.parametrize("layout", ["{part}/{name}", "{name}/{part}", "export/{part}/{name}"])
def test_a_given_split_is_kept(tmp_path, layout):
    names = ["Train", "valid", "test"]
    make(tmp_path, *(layout.format(part=part, name=name) for part in names for name in "ab"))
    folders = read_class_folders(tmp_path)
    assert folders.classes == ["a", "b"]
    for name, part in zip(names, folders.split(3), strict=True):
        assert len(part) == 20
        assert all(name in folders.paths[index].relative_to(tmp_path).parts for index in part)
    with pytest.raises(ValueError, match="Cross-validation"):
        folders.split(0, folds=3)


def test_a_class_missing_from_one_part_shifts_no_label(tmp_path):
    folders = read_class_folders(make(tmp_path, "train/a", "train/b", "val/b", "test/b"))
    assert {folders.labels[index] for index in folders.split(0).test} == {1}


def test_a_lone_held_out_folder_is_the_test_and_unlabelled_photos_are_left_out(tmp_path):
    folders = read_class_folders(make(tmp_path, "train/a", "train/b", "val/a", "val/b", "test"))
    parts = folders.split(0)
    assert [len(part) for part in parts] == [16, 4, 20]
    assert {folders.paths[index].parent.parent.name for index in parts.test} == {"val"}
    assert len(folders.left_out) == 10


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ([], "holds no photos"),
        (["."], "at least two classes"),
        (["a"], "at least two classes"),
        (["train", "test"], "in no class"),
        (["train/a", "train/b", "val/B"], "'B' has val photos but none to train on"),
        (["train/images", "valid/images"], "at least two classes"),
    ],
)
def test_other_layouts_are_refused_with_the_cause(tmp_path, layout, message):
    with pytest.raises(ValueError, match=message):
        read_class_folders(make(tmp_path, *layout))


def test_plantvillage_reads_as_it_is(real_data):
    folders = read_class_folders(real_data / "plantvillage")
    assert len(folders.classes) == 34
    assert [len(part) for part in folders.split(0)] == [1428, 408, 204]


@pytest.mark.parametrize("layout", ["{part}/{name}", "{name}/{part}"])
@pytest.mark.parametrize("names", [("training_set", "test_set"), ("TrainData", "Hold-out"), ("seg_train", "val2017")])
def test_a_split_is_known_by_any_usual_name(tmp_path, layout, names):
    make(tmp_path, *(layout.format(part=part, name=name) for part in names for name in ("valerian", "rust")))
    folders = read_class_folders(tmp_path)
    assert folders.classes == ["rust", "valerian"]
    assert all(names[1] in folders.paths[index].parts for index in folders.split(0).test)


def test_folders_that_may_be_a_split_or_the_classes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="either may be the classes"):
        read_class_folders(make(tmp_path, "entrenamiento/roya", "entrenamiento/sana", "prueba/roya", "prueba/sana"))
