"""examples/detect.py and its reading of datasets."""

import shutil
from argparse import Namespace
from pathlib import Path

import detect
import pandas as pd
import pytest
import torch
import yaml
from common.sweep import Run
from detection.dataset import Box, lay_out, read_dataset
from detection.trainer import keep_threads, trainer_class
from PIL import Image
from ultralytics import YOLO
from ultralytics.data.utils import verify_image
from ultralytics.utils.torch_utils import select_device

import seafec
from tests.ultralytics_adapter.tiny import ours, settings, structure, table, write_dataset, write_yaml

QUICK = ["--epochs", "2", "--val-every", "2", "--image-size", "64", "--batch-size", "4", "--workers", "0"]


@pytest.fixture
def folder(tmp_path):
    write_dataset(tmp_path / "data", (("train", 8), ("val", 4), ("test", 4)))
    return tmp_path / "data"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_picking_the_cpu_keeps_the_processs_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    keep_threads()
    select_device("cpu", verbose=False)
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    keep_threads()
    assert after == 1


def test_a_sweep_writes_results_and_figures_and_leaves_the_data_alone(folder):
    before = contents(folder)
    detect.main(["--data", str(folder / "data.yaml"), "--out", "out", "--set", "plots=False", *QUICK])
    results = pd.read_csv("out/results.csv").set_index("variant")
    assert sorted(results.index) == ["equal-cost", "seafec", "stock"] and set(results["split"]) == {"test"}
    assert (results["val_loss"] > 0).all() and not results["learned"].any()
    assert results[["map50", "map50_95", "precision", "recall", "ms_per_image"]].notna().all().all()
    assert (results.loc["seafec", ["parameters", "gmacs"]] > results.loc["stock", ["parameters", "gmacs"]]).all()
    assert len(structure(YOLO("out/runs/seafec-seed42/model.pt"))) == 6
    assert Image.open("out/predictions.png").width == 4 * 4 * 120
    assert contents(folder) == before


def test_fine_tuning_with_val_only_never_lays_out_the_test_photos(folder, monkeypatch):
    YOLO(write_yaml("tiny.yaml", table())).save("tiny.pt")
    seen = []
    monkeypatch.setattr(detect, "lay_out", lambda *args: seen.extend(args[1]) or lay_out(*args))
    choices = ["--weights", "tiny.pt", "--variants", "mefe-reset", "--placement", "two-convs", "--val-only"]
    detect.main(["--data", str(folder), "--out", "out", *choices, "--set", "plots=False", *QUICK])
    assert seen == ["train", "val"] and pd.read_csv("out/results.csv")["split"].tolist() == ["val"]
    assert list(structure(YOLO("out/runs/mefe-reset-seed42/model.pt"))) == ["model.1.conv"]


def test_the_defaults_are_the_papers_recipe():
    args = detect.parse_arguments(["--data", "d.yaml"])
    found = detect.training_settings(args, Run("stock", args.seeds[0], None, Path("out")), Path("d.yaml"))
    keys = ["optimizer", "lr0", "momentum", "weight_decay", "batch", "imgsz", "epochs", "seed", "deterministic"]
    assert [found[key] for key in keys] == ["SGD", 5e-3, 0.937, 5e-4, 16, 640, 300, 42, True]
    assert (args.alpha, args.scales) == (0.5, [3, 7, 11])


def test_new_parameters_get_their_own_rates(data, tmp_path):
    flags = Namespace(new_lr_mult=10, new_decay_mult=0)
    trainer = trainer_class(flags)(overrides=settings(data, tmp_path, model="m.yaml", deterministic=False))
    model = YOLO(write_yaml("m.yaml", ours(weights="keep"))).model
    groups = trainer.build_optimizer(model, "SGD", lr=0.01, decay=0.5).param_groups
    rates = {parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}
    assert {rates[model.get_parameter(name)] for name in seafec.added_parameters(model)} == {(0.1, 0)}
    assert rates[model.get_parameter("model.1.conv.scarf.project.weight")] == (0.01, 0.5)
    assert len(rates) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "epochs=3"], "cannot change epochs"),
        (["--set", "mosaik=0"], "mosaik"),
        (["--set", "mosaic"], "KEY=VALUE"),
        (["--image-size", "100"], "multiple of 32"),
        (["--weights", "absent.pt"], "absent.pt"),
        (["--model", "yolo11n-seg"], "this script detects"),
    ],
)
def test_bad_flags_are_refused(folder, flags, message):
    with pytest.raises((ValueError, OSError), match=message):
        detect.main(["--data", str(folder), "--out", "out", *flags])


def test_a_roboflow_export_reads_as_it_is(folder):
    for part, name in (("train", "train"), ("val", "valid")):
        for kind in ("images", "labels"):
            shutil.copytree(folder / kind / part, folder / name / kind)
    (folder / "train/labels/0.txt").unlink()
    (folder / "train/labels/0.TXT").write_bytes(
        b"\xef\xbb\xbf1 0.5 0.2 0.1 0.2 0.1 0.6 0.5 0.6\r\n\r\n0.0\t.5 .5 .2 .2"
    )
    text = "path: ../datasets/roboflow\ntrain: ../train/images\nval: valid\\images\ntest:\nnames: [no, 007]"
    (folder / "data.yaml").write_text(text)
    dataset = read_dataset(folder / "data.yaml")
    assert dataset.names == ["no", "007"] and [len(photos) for photos in dataset.parts.values()] == [8, 4]
    assert dataset.parts["train"][0].boxes == [
        pytest.approx((1, 0.3, 0.4, 0.4, 0.4)),
        pytest.approx((0, 0.5, 0.5, 0.2, 0.2)),
    ]
    laid_out = lay_out(dataset, dataset.parts, Path("clean"))
    assert yaml.safe_load(laid_out.read_text())["names"] == ["no", "007"]


def test_keypoints_are_not_taken_for_a_polygon(folder):
    (folder / "data.yaml").write_text((folder / "data.yaml").read_text() + "\nkpt_shape: [2, 2]")
    (folder / "labels/val/1.txt").write_text("1 .5 .5 .2 .4 .45 .45 .55 .55")
    assert read_dataset(folder).parts["val"][1].boxes == [pytest.approx((1, 0.5, 0.5, 0.2, 0.4))]


def test_every_label_without_a_photo_is_named(folder):
    (folder / "labels/val/classes.txt").write_text("a\nb")
    for name in "train/IMG_1.txt", "val/1.png.txt":
        (folder / "labels" / name).write_text("0 .5 .5 .1 .1")
    with pytest.raises(ValueError, match=r"match no photo.*\n.*IMG_1\.txt\n.*1\.png\.txt$"):
        read_dataset(folder)


def test_five_channels_train_as_five(folder):
    for photo in list(folder.glob("images/*/*")):
        bands = [*Image.open(photo).split(), *Image.open(photo).split()[:2]]
        bands[0].save(photo.with_suffix(".tiff"), save_all=True, append_images=bands[1:])
        photo.unlink()
    with pytest.raises(ValueError, match="several pages"):
        read_dataset(folder)
    (folder / "data.yaml").write_text((folder / "data.yaml").read_text() + "\nchannels: 5")
    YOLO(write_yaml("tiny.yaml", table())).save("tiny.pt")
    choices = ["--weights", "tiny.pt", "--variants", "stock", "--set", "plots=False"]
    detect.main(["--data", str(folder), "--out", "out", *choices, *QUICK])
    assert YOLO("out/runs/stock-seed42/model.pt").model.model[0].conv.in_channels == 5


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("labels/val/1.txt", "0 .5 .5 .1 .1\n2 .5 .5 .1 .1", r"1\.txt: Label class 2 exceeds"),
        ("labels/val/1.txt", "0 32 32 10 10", "non-normalized"),
        ("labels/val/1.txt", "0 .5 .5 nan .1", "out of bounds"),
        ("labels/val/1.txt", "0 .5 .5 .1 .1 .9", "6 columns"),
        ("labels/val/1.txt", "0 0,5 0,5 0,1 0,1", "1.txt.*0,5"),
        ("images/val/1.png", "", r"1\.png cannot be read"),
        ("images/val/1.gif", "", r"does not read \.gif"),
        ("data.yaml", "train: images/train\nnames: [a, b]", "no val images"),
        ("data.yaml", "train: gone\nval: gone\nnames: [a, b]", "names gone"),
        ("data.yaml", "train: images/train\nval: images/val\nnames: {1: a, 2: b}", "numbered 0 to 1"),
        ("data.yaml", "train: images/train\nval: images/val\nnc: 3\nnames: [a, b]", "nc is 3"),
        ("data.yaml", "names: [a", "not valid yaml"),
    ],
)
def test_bad_data_is_refused_with_its_place(folder, file, text, message):
    (folder / file).write_text(text)
    with pytest.raises((ValueError, OSError), match=message):
        read_dataset(folder)


def test_a_jpeg_that_ultralytics_would_repair_is_not_written_to(folder):
    photo = folder / "images/val/phone.jpg"
    Image.new("RGB", (32, 32)).save(photo)
    photo.write_bytes(original := photo.read_bytes() + b"trailer")
    dataset = read_dataset(folder)
    lay_out(dataset, dataset.parts, Path("clean"))
    (staged,) = Path("clean").rglob("*phone.jpg")
    verify_image(((str(staged), 0), ""))  # which in some releases writes the file again
    assert not staged.samefile(photo) and photo.read_bytes() == original


def test_folds_keep_the_copies_of_a_photo_together_and_leave_the_test_part_out(folder):
    for index in range(8):
        (folder / f"images/train/{index}.png").rename(folder / f"images/train/leaf{index // 2}.rf.{index}.png")
        (folder / f"labels/train/{index}.txt").rename(folder / f"labels/train/leaf{index // 2}.rf.{index}.txt")
    dataset = read_dataset(folder)
    folds = [dataset.split(0, 2, fold) for fold in range(2)]
    assert sorted(folds[0]["test"] + folds[1]["test"]) == sorted(dataset.parts["train"] + dataset.parts["val"])
    for parts in folds:
        leaves = [{p.image.name[:5] for p in photos if ".rf." in p.image.name} for photos in parts.values()]
        assert sum(map(len, leaves)) == 4


def test_a_copy_of_a_held_out_photo_is_not_trained_on(folder):
    shutil.copyfile(folder / "images/test/0.png", folder / "images/train/3.png")
    parts = read_dataset(folder).split(0, None, None)
    assert [len(photos) for photos in parts.values()] == [7, 4, 4]
    assert "3.png" not in [photo.image.name for photo in parts["train"]]


@pytest.mark.parametrize(
    ("name", "photos", "boxes"), [("coffee-lesions", [338, 42], 1358), ("sesame-crop-weed", [190, 40, 23], 448)]
)
def test_real_datasets_read_whole(real_data, name, photos, boxes):
    parts = read_dataset(real_data / name / "data.yaml").parts.values()
    assert [len(part) for part in parts] == photos
    assert sum(isinstance(box, Box) for part in parts for photo in part for box in photo.boxes) == boxes
