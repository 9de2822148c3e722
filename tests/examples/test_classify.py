import json
import os
import subprocess
import sys
from dataclasses import replace

import classify
import demo
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from classification import photos as photos_module
from classification.classifier import Classifier, scores
from classification.leaves import write_leaves
from classification.lora import add_lora, merge_lora
from classification.photos import Photos
from classification.training import SCHEDULES, fit, predict
from common.copies import copy_groups
from common.cost import measure_cost
from common.variants import VARIANTS
from PIL import Image
from safetensors.torch import load_file, save_file

import seafec
from seafec import cli
from seafec.data.folders import read_class_folders

TINY = ["--model", "test_resnet", "--image-size", "32", "--batch-size", "8", "--epochs", "2", "--device", "cpu"]


@pytest.fixture(scope="module")
def leaves(tmp_path_factory):
    """Five classes, with the clutter and the file types of a real folder."""
    folder = tmp_path_factory.mktemp("leaves")
    write_leaves(folder, 9)
    photo = Image.open(folder / "rust/synthetic-0.jpg")
    photo.convert("L").save(folder / "rust/grey.JPG")
    photo.convert("RGBA").resize((50, 90)).save(folder / "rust/alpha.PNG")
    for name in ("rust/._grey.JPG", "rust/Thumbs.db", "README.txt"):
        (folder / name).write_text("not a photo")
    (folder / "streak").rename(folder / r"$\streak_{$, ç")
    return folder


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "stock.safetensors"
    torch.manual_seed(1)
    save_file(timm.create_model("test_resnet", zero_init_last=False).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def flags(leaves, weights):
    return [*TINY, "--data", str(leaves), "--weights", str(weights)]


@pytest.fixture(scope="module")
def out(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    classify.main([*flags, "--seeds", "0", "1", "--out", str(out)])
    return out


def test_a_sweep_writes_its_table_and_figures(out):
    results = pd.read_csv(out / "results.csv").set_index(["variant", "seed"])
    assert sorted(results.index) == [(name, seed) for name in ("equal-cost", "seafec", "stock") for seed in (0, 1)]
    for seed, epochs in results.loc["equal-cost", "epochs"].items():
        assert len(pd.read_csv(out / f"runs/equal-cost-seed{seed}/history.csv")) == np.ceil(epochs)
    assert results.loc["equal-cost", "parameters"].equals(results.loc["stock", "parameters"])
    assert set(pd.read_csv(out / "comparison.csv")["metric"]) == {"accuracy", "val_loss"}
    assert results[["accuracy", "precision", "recall", "specificity", "f1"]].stack().between(0, 100).all()
    costs = ["parameters", "gmacs"]
    assert (results.loc["seafec", costs] > results.loc["stock", costs]).all(axis=None)
    assert (results.loc["seafec", ["logit_change_without_mefe", "logit_change_without_attention"]] > 0).all(axis=None)
    for name in ("comparison", "curves", "gradcam"):
        assert np.asarray(Image.open(out / f"{name}.png")).std() > 0


def test_the_exported_model_predicts_through_the_command_as_in_torch(out, leaves, tmp_path):
    folders = read_class_folders(leaves)
    paths = [str(folders.paths[index]) for index in folders.split(1).test]
    run = out / "runs/seafec-seed1"
    cli.main(["classify", str(run / "model.onnx"), *paths, "--top", "1", "--out", str(tmp_path / "a.csv")])
    network = seafec.load(timm.create_model("test_resnet", num_classes=5), run / "model.safetensors")
    logits, _ = predict(Classifier(network), Photos(folders, 32), folders.split(1).test, 8)
    rows, best = pd.read_csv(tmp_path / "a.csv"), logits.softmax(1).max(1)
    assert list(rows.class_1) == [folders.classes[index] for index in best.indices]
    assert list(rows.probability_1) == pytest.approx(best.values.tolist(), abs=1e-4)


def test_the_saved_model_is_the_best_epochs_and_gives_the_reported_score(out, leaves):
    run = out / "runs/seafec-seed1"
    network = timm.create_model("test_resnet", num_classes=len(json.loads((run / "classes.json").read_text())))
    seafec.load(network, run / "model.safetensors")
    folders = read_class_folders(leaves)
    photos = Photos(replace(folders, groups=copy_groups(folders.paths)), 32)
    _, val, test = (scores(*predict(Classifier(network), photos, part, 8)) for part in photos.folders.split(1))
    best = pd.read_csv(run / "history.csv").sort_values(["val_accuracy", "val_loss"], ascending=[False, True]).iloc[0]
    assert val["loss"] == pytest.approx(best.val_loss, rel=1e-4)
    row = json.loads((run / "result.json").read_text())["row"]
    assert (test["loss"], val["loss"]) == pytest.approx((row["loss"], row["val_loss"]), rel=1e-4)


def test_a_finished_sweep_only_reports(out, flags, capsys, monkeypatch):
    monkeypatch.setattr(classify, "fit", None)
    classify.main([*flags, "--seeds", "0", "1", "--out", str(out)])
    assert "95% interval" in capsys.readouterr().out


def test_variants_of_a_seed_see_the_same_batches_and_never_the_test_photos(flags, leaves, tmp_path, monkeypatch):
    args = classify.parse_arguments(flags)
    monkeypatch.setattr(photos_module, "CACHE_BYTES", 0)
    photos, args.workers = Photos(read_class_folders(leaves), 32), 0
    split, seen = photos.folders.split(0), {}
    for index in split.test:
        photos.folders.paths[index] = tmp_path / "must not be read"
    for variant in ("stock", "mefe-reset"):
        network = classify.build_network(variant, 5, args)
        batches = seen[variant] = []
        network.register_forward_pre_hook(lambda _, inputs, batches=batches: batches.append(inputs[0]))
        fit(Classifier(network), photos, split, 0, tmp_path / variant, args)
    assert torch.equal(torch.cat(seen["stock"]), torch.cat(seen["mefe-reset"]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_start_from_the_same_head_and_kept_ones_from_the_same_function(flags, variant):
    args, image = classify.parse_arguments(flags), torch.randn(2, 3, 32, 32)
    networks = []
    for name in ("stock", variant):
        torch.manual_seed(0)
        networks.append(classify.build_network(name, 5, args).eval())
    assert torch.equal(networks[0].fc.weight, networks[1].fc.weight)
    assert torch.allclose(networks[0](image), networks[1](image), atol=1e-5) != variant.endswith("reset")


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_multiplier_reaches_the_new_parameters_alone(flags, leaves, tmp_path, schedule):
    flags = [*flags, "--schedule", schedule]
    args = classify.parse_arguments([*flags, "--epochs", "1", "--lr", "1e-6", "--new-lr-mult", "1000"])
    network, photos = classify.build_network("seafec", 5, args), Photos(read_class_folders(leaves), 32)
    before = {name: parameter.clone() for name, parameter in network.named_parameters()}
    fit(Classifier(network), photos, photos.folders.split(0), 0, tmp_path, args)
    fast = {name for name, parameter in network.named_parameters() if (parameter - before[name]).abs().max() > 2e-5}
    assert {name.rpartition("conv1.")[2] for name in fast} >= {"mefe.fuse.weight", "scarf.attend.weight"}
    assert fast <= set(seafec.added_parameters(network))
    assert not any("project" in name for name in fast)


def test_frozen_parameters_stay_and_the_rest_learn(leaves, tmp_path):
    more = ["--scratch", "--data", str(leaves), "--freeze", "conv1.*", "*.scarf.*", "--schedule", "one-cycle"]
    args = classify.parse_arguments([*TINY, *more, "--model-kwargs", "channels=8,8,16,16", "zero_init_last=False"])
    network, photos = classify.build_network("seafec", 5, args), Photos(read_class_folders(leaves), 32)
    assert network.layer1[0].conv1.out_channels == 8
    before = {name: parameter.clone() for name, parameter in network.named_parameters()}
    fit(Classifier(network), photos, photos.folders.split(0), 0, tmp_path, args)
    moved = {name for name, parameter in network.named_parameters() if not torch.equal(parameter, before[name])}
    assert moved >= {"fc.weight", "layer1.0.conv1.mefe.fuse.weight"}
    assert not any(name.startswith("conv1.") or ".scarf." in name for name in moved)


@pytest.mark.parametrize(("variant", "part"), [("stock", "fc"), ("seafec", ".mefe."), ("lora", ".up")])
def test_a_frozen_model_trains_its_head_and_what_the_variant_adds(flags, leaves, tmp_path, variant, part):
    args = classify.parse_arguments([*flags, "--frozen"])
    network, photos = classify.build_network(variant, 5, args), Photos(read_class_folders(leaves), 32)
    before = {name: parameter.clone() for name, parameter in network.named_parameters()}
    fit(Classifier(network), photos, photos.folders.split(0), 0, tmp_path, args)
    moved = {name for name, parameter in network.named_parameters() if not torch.equal(parameter, before[name])}
    allowed = {"fc.weight", "fc.bias", *seafec.added_parameters(network)}
    assert "fc.weight" in moved and any(part in name for name in moved)
    assert all(name in allowed or name.endswith((".up", ".down")) for name in moved)


def test_lora_starts_as_the_stock_model_and_merges_into_one(flags):
    network, image = classify.create_model(5, classify.parse_arguments(flags), True).eval(), torch.randn(2, 3, 32, 32)
    stock, keys = network(image), set(network.state_dict())
    add_lora(network, 2)
    assert torch.equal(network(image), stock)
    for name, parameter in network.named_parameters():
        if name.endswith(".up"):
            torch.nn.init.normal_(parameter, std=0.1)
    adapted = network(image)
    merge_lora(network)
    assert set(network.state_dict()) == keys and torch.equal(network(image), adapted)
    assert not torch.allclose(adapted, stock)


def test_bf16_trains_on_half_an_epoch_and_validates_in_float32(flags, leaves, tmp_path):
    args = classify.parse_arguments([*flags, "--bf16", "--pooling", "grid", "--schedule", "one-cycle"])
    network, photos = classify.build_network("seafec", 5, args), Photos(read_class_folders(leaves), 32)
    assert network.layer1[0].conv1.mefe.pooling == "grid"
    split, seen, args.epochs = photos.folders.split(0), [], 0.5
    network.register_forward_hook(lambda module, _, logits: seen.append((module.training, logits.dtype)))
    fit(Classifier(network), photos, split, 0, tmp_path, args)
    assert set(seen) == {(True, torch.bfloat16), (False, torch.float32)}
    assert seen.count((True, torch.bfloat16)) == round(len(split.train) / 2) // 8


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--freeze", "laier1.*"], "matches no"),
        (["--freeze", "*"], "nothing to train"),
        (["--model-kwargs", "a=1"], "suit"),
    ],
)
def test_bad_model_flags_are_named(flags, more, message):
    with pytest.raises(ValueError, match=message):
        classify.build_network("seafec", 5, classify.parse_arguments([*flags, *more]))


def test_every_unreadable_photo_is_named_before_training(tmp_path):
    write_leaves(tmp_path / "data", 3)
    for name in ("rust/a.jpg", "blight/b.png"):
        (tmp_path / "data" / name).write_text("cut off")
    with pytest.raises(ValueError, match=r"(?s)b\.png.*a\.jpg"):
        classify.main([*TINY, "--scratch", "--data", str(tmp_path / "data"), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_results_cannot_land_among_the_photos(flags, leaves):
    with pytest.raises(ValueError, match="would be read as photos"):
        classify.main([*flags, "--out", str(leaves / "runs")])


def test_scores_on_a_case_worked_by_hand():
    found = scores(torch.eye(2)[[0, 0, 1, 1]], torch.tensor([0, 0, 0, 1]))
    del found["loss"]
    expected = {"accuracy": 75, "precision": 75, "recall": 250 / 3, "specificity": 250 / 3, "f1": 220 / 3}
    assert found == pytest.approx(expected)


def test_resnet18_costs_what_the_paper_says():
    cost = measure_cost(timm.create_model("resnet18"), 224)
    assert (cost["parameters"], round(cost["gmacs"], 2)) == (11_689_512, 1.81)


def test_two_cpu_processes_train_one_model(flags, weights, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launch, classify.__file__, *flags, "--out", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Training seafec-seed42") == done.stdout.count("Costs") == 1
    assert pd.read_csv(tmp_path / "results.csv")["variant"].tolist() == ["equal-cost", "seafec", "stock"]
    trained = load_file(tmp_path / "runs/stock-seed42/model.safetensors")
    assert not torch.equal(trained["conv1.0.weight"], load_file(weights)["conv1.0.weight"])


@pytest.mark.parametrize("own_photos", [False, True])
def test_the_demo(own_photos, leaves, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "MOST_PHOTOS", 40)
    data = ["--data", str(leaves)] if own_photos else ["--leaves", "8"]
    demo.main([*data, "--epochs", "1", "--image-size", "32", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert ("Synthetic" in printed) != own_photos
    assert "4 of 4 predictions are unchanged" in printed
    accuracy = {
        line.split()[0]: line.split()[1] for line in printed.splitlines() if line.startswith(("literal", "fused"))
    }
    assert accuracy["literal"] == accuracy["fused"]
    assert [path.name for path in tmp_path.iterdir()] == ["demo.png"]
