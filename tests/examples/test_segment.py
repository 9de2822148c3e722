import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import segment
import timm
import torch
from common.sweep import planned_runs
from safetensors.torch import save_file
from segmentation.data import FieldData
from segmentation.figures import weed_errors
from segmentation.flags import parse_flags
from segmentation.recipes import MSEA_VARIANTS, run_config
from segmentation.scores import boundary_counts, confusion_matrix, summarise
from segmentation.training import train_and_score
from sklearn import metrics

import seafec
from seafec.data.images import read_photo
from tests.mmseg_adapter import tiny

QUICK = ["--epochs", "1", "--batch-size", "4", "--workers", "0", "--device", "cpu", "--seeds", "0"]


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    return tiny.write_field(tmp_path_factory.mktemp("field"), shape=(64, 96))


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return tiny.write_field(tmp_path_factory.mktemp("videos"), [(f"video{letter}", 3) for letter in "abcde"])


def flags(root, *more):
    return ["--images", str(root / "images"), "--masks", str(root / "masks"), *QUICK, *map(str, more)]


def splits(root, *more):
    args = parse_flags(None, flags(root, "--variants", "stock", *more))
    data = FieldData(args)
    return [[[data.name_of(data.pairs[i]) for i in part] for part in data.split(run)] for run in planned_runs(args)]


def test_msea_net_and_unet_end_to_end(field, tmp_path):
    more = ["--model", "msea-net", "--image-size", 64, "--classes", *tiny.CLASSES, "--against-rest", "--out", tmp_path]
    segment.main(flags(field, *more, "--variants", "unet", "--out", tmp_path / "unet"))
    segment.main(flags(field, *more, "--variants", "full"))
    (row,) = pd.read_csv(tmp_path / "results.csv").to_dict("records")
    assert (row["variant"], row["seed"], row["parameters"]) == ("full", 0, 6_795_074)
    assert {"precision", "recall", "f1", "boundary_f1", "gmacs", "ms_per_image", "val_loss", "learned"} < row.keys()
    assert row["miou"] == pytest.approx((row["iou_rest"] + row["iou_weed"]) / 2, abs=1e-3)
    assert pd.read_csv(tmp_path / "unet/results.csv")["parameters"][0] > 25e6

    run = tmp_path / "runs/full-seed0"
    confusion = pd.read_csv(run / "confusion.csv", index_col=0)
    assert confusion.to_numpy().sum() == 2 * 64 * 96  # the test photos, whole and unfiltered
    assert sorted(path.name for path in run.glob("overlays/*/*")) == ["test0.png.jpg", "test1.png.jpg"]

    # The exported file, on its own metadata, and the saved config and weights give the same answer.
    from mmseg.apis import inference_model, init_model

    window = read_photo(field / "images/test/test0.png")[:, :64]
    model = init_model(str(run / "config.py"), str(run / "best.pth"), device="cpu")
    expected = inference_model(model, window[..., ::-1].copy()).seg_logits.data
    exported = seafec.predict_tiled(run / "model.onnx", torch.from_numpy(window).permute(2, 0, 1), logits=True)
    torch.testing.assert_close(exported, expected, rtol=1e-3, atol=1e-3)


def test_half_an_epoch_in_bf16_takes_half_the_steps(field, tmp_path):
    more = ["--depth", 18, "--scratch", "--image-size", 32, "--batch-size", 2, "--bf16", "--no-onnx", "--out", tmp_path]
    args = parse_flags(None, flags(field, "--variants", "stock", "--classes", *tiny.CLASSES, *more))
    data, (run,), dtypes = FieldData(args), planned_runs(args), []
    run.folder.mkdir(parents=True)
    args.epochs = 0.5

    def note(module, _, output):
        if module.training and type(module).__name__ == "ResNet":
            dtypes.append(output[-1].dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        assert train_and_score(args, data, run)["epochs"] == 0.5
    assert dtypes == [torch.bfloat16] * (len(data.split(run).train) // 4) != []


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file(timm.create_model("resnet18").state_dict(), path)
    return path


def test_a_pretrained_encoder_reaches_both_nets_and_the_onnx_file(field, tmp_path):
    from mmseg.registry import MODELS

    start = timm.create_model("resnet10t").state_dict()
    save_file(start, weights := tmp_path / "start.safetensors")
    more = ["--model", "msea-net", "--encoder", "resnet10t", "--weights", weights, "--image-size", 64, "--lr", 1e-6]
    more = flags(field, *more, "--classes", *tiny.CLASSES, "--out", tmp_path)
    segment.main([*more, "--variants", "full"])
    run, name = tmp_path / "runs/full-seed0", "layer4.0.conv2.weight"
    trained = torch.load(run / "best.pth")["state_dict"][f"backbone.net.encoder.{name}"]
    torch.testing.assert_close(trained, start[name], rtol=0, atol=1e-4)
    assert seafec.predict_tiled(run / "model.onnx", torch.zeros(3, 70, 90, dtype=torch.uint8)).shape == (70, 90)

    args = parse_flags(None, more)
    unet = MODELS.build(run_config(args, FieldData(args), planned_runs(args)[0]).model.backbone)
    unet.init_weights()
    assert torch.equal(unet.net.encoder.model.get_parameter(name), start[name])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--encoder", "resnet81"], "no model named"),
        (["--encoder", "resnet18", "--variants", "no-msca"], "which --encoder replaces"),
        (["--weights", __file__], "that --encoder names"),
    ],
)
def test_bad_encoder_flags(field, capsys, more, message):
    with pytest.raises(SystemExit):
        parse_flags(None, flags(field, "--model", "msea-net", *more))
    assert message in capsys.readouterr().err


def test_deeplab_in_two_processes_from_local_weights(field, resnet, tmp_path):
    more = ["--depth", 18, "--weights", resnet, "--image-size", 32, "--scale", 0.5, "--variants", "seafec"]
    more += ["--new-lr-mult", 10, "--val-only", "--no-onnx", "--out", tmp_path]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(Path(segment.__file__).parents[1])}
    command = [*launch, "--nproc-per-node=2", segment.__file__, *flags(field, *more)]
    subprocess.run(command, env=environment, check=True, timeout=900)
    run = tmp_path / "runs/seafec-seed0"
    assert len(pd.read_csv(tmp_path / "results.csv")) == 1
    assert pd.read_csv(run / "confusion.csv", index_col=0).to_numpy().sum() == 2 * 64 * 96  # at the masks' own size
    assert sorted(path.name for path in run.glob("overlays/*/*")) == ["val0.png.jpg", "val1.png.jpg"]
    trained, start = torch.load(run / "best.pth")["state_dict"], timm.models.load_state_dict(str(resnet))
    torch.testing.assert_close(trained["backbone.conv1.weight"], start["conv1.weight"], rtol=0, atol=2e-3)


def test_training_stops_early_and_the_best_epoch_is_scored(field, tmp_path):
    more = ["--model", "msea-net", "--variants", "no-msca-encoder", "--image-size", 64, "--scale", 0.6, "--no-onnx"]
    segment.main(flags(field, *more, "--epochs", 30, "--patience", 1, "--lr", 1, "--out", tmp_path))
    (row,) = pd.read_csv(tmp_path / "results.csv").to_dict("records")
    assert row["best_epoch"] + 1 == row["epochs"] < 30


def test_weights_of_another_network_are_refused(field, resnet, tmp_path):
    with pytest.raises(ValueError, match="is not timm's or torchvision's ResNet-50"):
        segment.main(flags(field, "--weights", resnet, "--out", tmp_path))


@pytest.mark.parametrize("variant", MSEA_VARIANTS)
def test_the_papers_recipe_is_the_default(field, variant):
    paths = ["--images", str(field / "images"), "--masks", str(field / "masks"), "--classes", *tiny.CLASSES]
    args = parse_flags(None, [*paths, "--model", "msea-net", "--against-rest", "--variants", variant])
    config = run_config(args, FieldData(args), planned_runs(args)[0])
    assert config.optim_wrapper.optimizer == {"type": "Adam", "lr": 2e-3, "fused": True}
    assert (config.train_dataloader.batch_size, config.train_cfg.max_epochs) == (64, 200)
    assert config.train_dataloader.dataset.patches == {"size": 256, "min_weed": 0.03, "weeds": ["weed"], "scale": 1}
    assert "patches" not in config.val_dataloader.dataset
    assert (config.custom_hooks[0].monitor, config.custom_hooks[0].patience) == ("val/loss", 20)
    assert config.model.decode_head.loss_decode.type == "DiceFocalLoss"


def test_subfolders_are_the_split(field):
    ((train, val, test),) = splits(field)
    assert [{name.split("/")[0] for name in part} for part in (train, val, test)] == [{"train"}, {"val"}, {"test"}]


def test_folds_keep_groups_apart_and_test_every_photo_once(videos):
    folds = splits(videos, "--group", "video.", "--folds", 5)
    assert len({name for _, _, test in folds for name in test}) == sum(len(test) for _, _, test in folds) == 15
    for parts in folds:
        assert sum(len({name[:6] for name in part}) for part in parts) == 5


def test_a_split_given_as_lists(videos, tmp_path):
    (tmp_path / "train.txt").write_text("videoa0\nvideoa1\nvideoa2\nvideob0\n")
    (tmp_path / "val.txt").write_text("videoc0.png\n")
    ((train, val, test),) = splits(videos, "--split", tmp_path)
    assert (len(train), len(val), test) == (3, 1, ["videoc/videoc0.png"])
    (tmp_path / "test.txt").write_text("videob0\n")
    with pytest.raises(ValueError, match=r"videob0\.png is in both"):
        splits(videos, "--split", tmp_path)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--group", "videoa"], "does not match videob"),
        (["--group", "("], "not a regular expression"),
        (["--group", "video"], "Too few groups"),
        (["--against-rest"], "Say which classes are weeds"),
        (["--classes", *tiny.CLASSES, "dock=7"], "No mask holds the class 'dock'"),
        (["--batch-size", "1"], "at least 2"),
    ],
)
def test_bad_input(videos, tmp_path, more, message):
    with pytest.raises(ValueError, match=message):
        segment.main(flags(videos, "--out", tmp_path, *more))


def test_scores_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    truth, predicted = random.choice([0, 1, 2, 255], (30, 30)), random.choice(3, (30, 30), p=[0.7, 0.2, 0.1])
    scores = summarise(confusion_matrix(truth, predicted, 4), boundary_counts(truth, predicted, 4, 2), "abcd")
    oracles = {"miou": "jaccard_score", "precision": "precision_score", "recall": "recall_score", "f1": "f1_score"}
    for name, oracle in oracles.items():
        expected = getattr(metrics, oracle)(truth[truth != 255], predicted[truth != 255], average="macro")
        assert scores[name] == pytest.approx(100 * expected)
    assert np.isnan(scores["iou_d"])


@pytest.mark.parametrize(("shift", "expected"), [(0, 100), (2, 100), (3, 0)])
def test_an_edge_counts_within_the_tolerance(shift, expected):
    truth, predicted = (np.tile(np.arange(20) >= edge, (10, 1)).astype(int) for edge in (8, 8 + shift))
    truth[:3] = 255
    counts = boundary_counts(truth, predicted, 2, tolerance=2)
    assert counts[:, 1].tolist() == [7, 7]
    assert summarise(confusion_matrix(truth, predicted, 2), counts, "ab")["boundary_f1"] == expected


def test_weed_errors():
    truth, predicted = np.array([1, 0, 1, 0, 255]), np.array([1, 1, 0, 0, 1])
    assert weed_errors(truth, predicted, weeds=[1]).tolist() == [1, 2, 3, 0, 0]
