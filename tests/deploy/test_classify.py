import csv
import io

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import seafec
from seafec.cli import main
from seafec.deploy import ClassifierInfo

INFO = {"classes": ["=red", "vért, green", "blue"], "mean": [100, 110, 120], "std": [50, 60, 70], "size": 8}
COLOURS = [(250, 0, 0), (0, 250, 0), (0, 0, 250)]


def mean_colour():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seafec.export_onnx(mean_colour(), torch.randn(1, 3, 8, 8), "m.onnx", info=ClassifierInfo(**INFO))
    (tmp_path / "photos").mkdir()
    (tmp_path / "empty").mkdir()
    for index in range(11):
        Image.new("RGB", (20 + index, 15), COLOURS[index % 3]).save(f"photos/{index:02}.png")
    return tmp_path


def test_each_photo_gets_its_classes_and_a_bad_one_stops_nothing(folder):
    (folder / "photos/04.png").write_text("not a photo")
    (folder / "photos/00.png").rename("@first.png")
    with pytest.raises(SystemExit, match=r"04\.png"):
        main(["classify", "m.onnx", "@first.png", "photos", "--out", "new/classes.csv", "--top", "9"])
    rows = list(csv.DictReader(io.StringIO((folder / "new/classes.csv").read_text("utf-8"))))
    assert [row["photo"] for row in rows] == ["'@first.png", *(f"photos/{index:02}.png" for index in range(1, 11))]
    assert set(rows[4].values()) == {"photos/04.png", ""}
    for index in set(range(11)) - {4}:
        logits = (torch.tensor(COLOURS[index % 3]) - torch.tensor(INFO["mean"])) / torch.tensor(INFO["std"])
        assert rows[index]["class_1"] == ["'=red", "vért, green", "blue"][index % 3]
        found = [float(rows[index][f"probability_{rank}"]) for rank in (1, 2, 3)]
        assert found == pytest.approx(sorted(logits.softmax(0).tolist(), reverse=True), abs=2e-6)


def test_standard_output(folder, capsys):
    main(["classify", "m.onnx", "photos/02.png", "--top", "1"])
    assert capsys.readouterr().out.startswith("photo,class_1,probability_1\nphotos/02.png,blue,0.9")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.onnx photos typo", "no file or folder typo"),
        ("m.onnx empty", "holds no photos"),
        ("m.onnx photos --top 0", "at least 1"),
        ("m.onnx photos --out photos/00.png", r"\.csv"),
        ("photos/00.png photos", "not an ONNX model"),
        ("bare.onnx photos", "no metadata"),
    ],
)
def test_refusals(folder, arguments, message):
    seafec.export_onnx(mean_colour(), torch.randn(1, 3, 8, 8), "bare.onnx")
    with pytest.raises(SystemExit, match=message):
        main(["classify", *arguments.split()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classes": "ab"}, "names 2 classes"),
        ({"size": 9}, "at 9 pixels"),
        ({"std": [0.229, 0.224, 0.225]}, "by 255"),
        ({"mean": [0]}, "three"),
        ({"resize": 7}, "cropped"),
        ({"interpolation": "cubic"}, "bicubic"),
    ],
)
def test_info_that_does_not_fit(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        seafec.export_onnx(mean_colour(), torch.randn(1, 3, 8, 8), tmp_path / "m", info=ClassifierInfo(**INFO | change))


@given(st.integers(5, 90), st.integers(5, 90), st.sampled_from(["bilinear", "bicubic"]), st.booleans())
def test_preprocessing_is_timms(height, width, interpolation, crop):
    photo = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    info = ClassifierInfo(**INFO | {"size": 28}, resize=32 if crop else None, interpolation=interpolation)
    options = {"crop_pct": 0.875} if crop else {"crop_pct": 1.0, "crop_mode": "squash"}
    mean, std = np.divide([info.mean, info.std], 255).tolist()
    theirs = timm.data.create_transform(28, mean=mean, std=std, interpolation=interpolation, **options)
    torch.testing.assert_close(info.prepare(photo), theirs(Image.fromarray(photo)))
