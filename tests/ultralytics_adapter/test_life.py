"""From trained stock weights to an exported model. One file, so that one worker trains the stock model once."""

import shutil
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import ultralytics
from torch import nn
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import dist

import seafec
from seafec.cli import main
from seafec.integrations.ultralytics import SeafecConv
from seafec.integrations.ultralytics.conv import our_layers
from tests.twins import randomized
from tests.ultralytics_adapter.tiny import (
    SIZE,
    assert_same_outputs,
    boxes,
    ours,
    outputs,
    photos,
    python,
    settings,
    structure,
    table,
    train,
    write_yaml,
)

# What Ultralytics 8.4 picks by itself for long runs, and 8.4.0 for short ones.
MUON = {"optimizer": "MuSGD"} if find_spec("ultralytics.optim") else {}
PLACES = ["model.1.conv", "model.2.m.0.cv1.conv", "model.4.m.0.cv1.conv"]


def patched(source, **options):
    model = YOLO(source)
    seafec.patch(model, **options)
    return model


def at_start(model, data, folder, **changes):
    """The network that `train` begins with."""

    class StopError(Exception):
        pass

    def stop(trainer):
        raise StopError

    model.add_callback("on_train_start", stop)
    with pytest.raises(StopError):
        train(model, data, folder, **changes)
    torch.use_deterministic_algorithms(False)
    return model.trainer


@pytest.fixture(scope="module")
def trained_pt(stock_pt, data, tmp_path_factory):
    """Kept layers, fine-tuned. Then their MEFE is made to matter, which a few steps would not do."""
    folder = tmp_path_factory.mktemp("seafec")
    model = train(patched(stock_pt, targets=["blocks", "two-convs"]), data, folder)
    for layer in our_layers(model.model).values():
        nn.init.normal_(layer.mefe.fuse.weight, std=0.02)
    model.save(folder / "trained.pt")
    return folder / "trained.pt"


# Weights in


@pytest.mark.parametrize("layer", ["seafec", "scarf"])
def test_patch_keeps_the_predictions_and_drops_the_old_predictor(stock_pt, data, layer):
    model = YOLO(stock_pt)
    before = boxes(model, data)
    assert before[:, 4].mean() > 0.3 and before[:, 5].tolist() == [0, 1] * 4, "the stock model should have learned"
    seafec.patch(model, layer)
    torch.testing.assert_close(boxes(model, data), before, atol=1e-3, rtol=0)
    assert len(our_layers(model.predictor.model.model)) == 2
    assert_same_outputs(patched(stock_pt, layer=layer), YOLO(stock_pt))


@pytest.mark.parametrize(
    ("options", "rows", "by_name"),
    [
        ({"scales": (2, 3), "alpha": 0.3}, ["Conv", "Conv", "C2f_SEAFEC", "Conv", "C3k2_SEAFEC"], []),
        ({"targets": "two-convs", "layer": "mefe", "weights": "reset"}, ["Conv", "MEFE", "C2f", "Conv", "C3k2"], []),
        (
            {"targets": ["*.0.conv", "*.2.m.0.cv2.conv"], "weights": "reset"},
            ["SEAFEC", "Conv", "C2f", "Conv", "C3k2"],
            ["model.2.m.0.cv2.conv", "model.5.cv2.0.0.conv", "model.5.cv3.0.0.0.conv", "model.5.cv3.0.1.0.conv"],
        ),
    ],
)
def test_the_yaml_rebuilds_whatever_was_patched(stock_pt, options, rows, by_name):
    model = patched(stock_pt, **options)
    for layer in our_layers(model.model).values():
        randomized(layer)
    assert [row[2] for row in model.model.yaml["backbone"]] == rows
    assert list(model.model.yaml.get("seafec", {})) == by_name
    rebuilt = YOLO(write_yaml("rebuilt.yaml", model.model.yaml))
    rebuilt.model.load_state_dict(model.model.state_dict())
    assert structure(rebuilt) == structure(model)
    assert_same_outputs(rebuilt, model)


def test_a_conv_whose_weight_ultralytics_reads_is_refused(stock_pt):
    model = YOLO(stock_pt)
    before = repr(model.model), deepcopy(model.model.yaml)
    with pytest.raises(ValueError, match=r"model\.5\.cv2\.0\.2: Ultralytics reads its weight"):
        seafec.patch(model, targets=["blocks", "*.cv2.0.2"])
    assert (repr(model.model), model.model.yaml) == before


@pytest.mark.parametrize("way", ["patch", "patch the network", "load", "pretrained", "yaml and patch", "seafec.load"])
def test_training_starts_from_the_stock_function_with_our_layers(stock_pt, data, tmp_path, way):
    expected, changes = YOLO(stock_pt), {}
    if way in ("load", "pretrained"):
        model = YOLO(write_yaml("m.yaml", ours()))
        model, changes = (model.load(stock_pt), {}) if way == "load" else (model, {"pretrained": str(stock_pt)})
    elif way == "seafec.load":
        seafec.save(patched(stock_pt), "m.safetensors")
        model = seafec.load(YOLO(write_yaml("m.yaml", table())), "m.safetensors")
    else:
        model = expected = YOLO(write_yaml("m.yaml", table()) if way == "yaml and patch" else stock_pt)
        expected = deepcopy(model)
        seafec.patch(model.model if way == "patch the network" else model)
    trainer = at_start(model, data, tmp_path, **changes)
    assert len(structure(trainer)) >= 2 and not any(arguments["norm"] for _, arguments in structure(trainer).values())
    assert_same_outputs(trainer, expected)
    assert structure(YOLO(write_yaml("again.yaml", trainer.model.yaml))) == structure(trainer)


def test_the_first_conv_is_fitted_to_other_bands_as_in_a_stock_model(stock_pt):
    content = table()
    stock = DetectionModel(deepcopy(content), ch=1, verbose=False)
    content["backbone"][0][2] = "SEAFEC"
    model = DetectionModel(content, ch=1, verbose=False)
    for network in (stock, model):
        network.load(YOLO(stock_pt).model)
    x = torch.rand(2, 1, SIZE, SIZE)
    torch.testing.assert_close(model.model[0](x), stock.model[0](x), atol=1e-4, rtol=1e-4)


def test_our_checkpoint_loads_into_the_yaml_that_it_began_as(trained_pt):
    assert_same_outputs(YOLO(write_yaml("m.yaml", ours())).load(trained_pt), YOLO(trained_pt))


@pytest.mark.parametrize(
    ("content", "source", "message"),
    [
        (table(), "ours", "SEAFEC at model.1.conv and this model does not"),
        (ours(scales=[2, 4]), "ours", r"trained with scales=\[3, 5, 7\]"),
        (ours(weights="reset"), "ours", "trained with weights=keep"),
        (table("SCARF", "C2f_SEAFEC", "C3k2_SEAFEC"), "ours", "trained with layer=seafec"),
        (table("MEFE"), "stock", "MEFE alone cannot keep"),
        (ours(), "fused", "fused for inference"),
    ],
)
def test_weights_that_would_be_lost_are_refused(stock_pt, trained_pt, content, source, message):
    model, weights = YOLO(write_yaml("m.yaml", content)), YOLO(trained_pt if source == "ours" else stock_pt).model
    before = deepcopy(model)
    with pytest.raises(ValueError, match=message):
        model.model.load(weights.fuse(verbose=False) if source == "fused" else weights)
    assert model.model.yaml == before.model.yaml
    assert_same_outputs(model, before)


def test_layers_that_get_no_weights_are_named(stock_pt, warnings_logged):
    model = YOLO(write_yaml("m.yaml", ours(weights="reset"))).load(stock_pt)
    assert ", ".join(PLACES) in warnings_logged[-1]
    assert all(arguments["norm"] for _, arguments in structure(model).values())
    torch.testing.assert_close(model.model.model[3].state_dict(), YOLO(stock_pt).model.model[3].state_dict())
    wider = ours()
    wider["backbone"][4][3][0] = 32
    model = YOLO(write_yaml("m.yaml", wider)).load(stock_pt)
    assert f"into {PLACES[2]}:" in warnings_logged[-1]
    assert [arguments["norm"] for _, arguments in structure(model).values()] == [False, False, True]


def test_save_and_load_round_trip(trained_pt):
    seafec.save(YOLO(trained_pt), "m.safetensors")
    model = seafec.load(YOLO(write_yaml("m.yaml", table())), "m.safetensors")
    assert_same_outputs(model, YOLO(trained_pt))
    assert type(model.model.model[1]) is SeafecConv


def test_a_failed_load_leaves_the_model_and_its_yaml(stock_pt, trained_pt):
    def fail(*_):
        raise RuntimeError("a host's hook")

    seafec.save(YOLO(trained_pt), "m.safetensors")
    model, stock = YOLO(stock_pt), YOLO(stock_pt)
    checkpoint = model.ckpt
    with model.register_load_state_dict_post_hook(fail), pytest.raises(RuntimeError, match="hook"):
        seafec.load(model, "m.safetensors")
    assert (repr(model), model.model.yaml) == (repr(stock), stock.model.yaml) and model.ckpt is checkpoint
    assert torch.equal(outputs(model), outputs(stock))


def test_saving_a_patched_unfinished_checkpoint_saves_the_patched_model(stock_pt):
    checkpoint = torch.load(stock_pt, weights_only=False)
    torch.save(checkpoint | {"ema": checkpoint["model"], "model": None, "epoch": 3}, "unfinished.pt")
    patched("unfinished.pt").save("saved.pt")
    assert len(structure(YOLO("saved.pt"))) == 2


# Training


def test_fine_tuning_trains_our_layers_and_their_ema(trained_pt, data):
    model = YOLO(trained_pt)
    assert list(structure(model)) == PLACES
    for layer in our_layers(model.model).values():
        assert layer.scarf.attend.weight.any() and layer.logit_offset.any() and layer.mefe.norm.running_mean.any()
        assert (layer.mefe.norm.eps, layer.mefe.norm.momentum) == (1e-3, 0.03)
    assert model.val(data=data, imgsz=SIZE, plots=False, project=str(Path.cwd())).box.map50 > 0.7


def test_reset_layers_train_deterministically_and_frozen_ones_stay(data, tmp_path):
    def run():
        model, first = YOLO(write_yaml("m.yaml", ours())), {}
        model.add_callback("on_train_start", lambda trainer: first.update(deepcopy(trainer.model.state_dict())))
        return first, train(model, data, tmp_path, freeze=2, deterministic=True).trainer.model.state_dict()

    (first, last), (_, again) = run(), run()
    torch.testing.assert_close(last, again, atol=0, rtol=0)
    changed = {name for name in first if not torch.equal(first[name], last[name])}
    assert not any(name.startswith("model.1.") for name in changed)
    assert f"{PLACES[1]}.scarf.attend.weight" in changed and f"{PLACES[1]}.mefe.edge.weight" in changed


def test_weight_decay_leaves_a_kept_layer_the_plain_conv(stock_pt, data, tmp_path):
    trainer = at_start(patched(stock_pt, alpha=0.3), data, tmp_path, optimizer="SGD", lr0=0.1, weight_decay=0.1)
    for parameter in trainer.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    trainer.optimizer.step()
    layer, conv = (model.model.get_submodule(PLACES[1]) for model in (trainer, YOLO(stock_pt)))
    x, shrunk = torch.randn(1, 8, 9, 9), 1 - 0.1 * 0.1 * (1 + trainer.args.momentum)
    torch.testing.assert_close(layer(x), shrunk * conv(x), atol=1e-5, rtol=1e-4)
    assert layer.alpha.item() == pytest.approx(0.3)


def test_muon_takes_our_parameters(stock_pt, data, tmp_path):
    pytest.importorskip("ultralytics.optim.muon")
    model = train(patched(stock_pt), data, tmp_path, optimizer="MuSGD", lr0=5e-3)
    assert model.metrics.box.map50 > 0.7
    assert all(layer.scarf.eca.weight.any() for layer in our_layers(model.model).values())
    groups = model.trainer.optimizer.param_groups
    assert sum(len(group["params"]) for group in groups) == len([*model.trainer.model.parameters()])
    (group,) = (group for group in groups if any(weight.ndim == 3 for weight in group["params"]))
    assert (group["use_muon"], group["initial_lr"], group["weight_decay"]) == (False, 5e-3, 5e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_matches_full_precision(trained_pt, dtype):
    """Ultralytics' own AMP check runs a stock model."""
    layers = YOLO(trained_pt).model.model[:5].train().requires_grad_()
    x = torch.rand(2, 3, SIZE, SIZE)
    with torch.autocast("cpu", dtype):
        y = layers(x)
    y.float().square().mean().backward()
    assert y.dtype == dtype and all(parameter.grad.isfinite().all() for parameter in layers.parameters())
    assert (y - layers(x)).norm() / y.float().norm() < 8 * torch.finfo(dtype).eps


def test_predict_and_train_stay_on_the_fused_path(trained_pt, data, tmp_path):
    """A forced backend raises if anything, such as a hook left by the FLOP counter, is in its way."""
    model = YOLO(trained_pt)
    with seafec.backend("reference"):
        expected = boxes(YOLO(trained_pt), data)
    with seafec.backend("numba"):
        model.info()
        torch.testing.assert_close(boxes(model, data), expected, atol=1e-3, rtol=0)
        train(YOLO(write_yaml("m.yaml", ours())), data, tmp_path, verbose=True)


def test_fuse_skips_our_layers_and_keeps_the_outputs(trained_pt):
    model = YOLO(trained_pt)
    before = outputs(model)
    model.fuse()
    model.fuse()
    assert not hasattr(model.model.model[0], "bn") and list(structure(model)) == PLACES
    torch.testing.assert_close(outputs(model), before, atol=1e-3, rtol=1e-4)


# New processes


def test_a_process_that_never_imports_seafec_resumes(stock_pt, data, tmp_path):
    model = YOLO(write_yaml("m.yaml", ours()))
    model.add_callback("on_model_save", lambda trainer: trainer.epoch or shutil.copy(trainer.last, "first.pt"))
    train(model, data, tmp_path, epochs=2, pretrained=str(stock_pt), **MUON)
    shutil.rmtree(tmp_path / "run")
    script = "from ultralytics import YOLO; YOLO('first.pt').train(resume=True)"
    assert "from epoch 2 to 2" in python("-c", script)
    assert structure(YOLO(tmp_path / "run/weights/last.pt")) == structure(model)


def test_patch_needs_no_import_of_the_adapter(stock_pt):
    script = f"""
import sys, seafec
assert "ultralytics" not in sys.modules
from ultralytics import YOLO
model = YOLO({str(stock_pt)!r})
seafec.patch(model)
model.save("patched.pt")
"""
    python("-c", script)
    assert len(structure(YOLO("patched.pt"))) == 2


@pytest.mark.parametrize("start", ["yaml", "patched"])
def test_the_script_for_each_gpu_trains_our_model(stock_pt, data, tmp_path, start):
    """The script that Ultralytics hands to torchrun, run here as one CPU process."""
    source = write_yaml(tmp_path / "m.yaml", ours()) if start == "yaml" else str(stock_pt)
    trainer = DetectionTrainer(overrides=settings(data, tmp_path, model=source, **MUON))
    expected = YOLO(source) if start == "yaml" else patched(source)
    if start == "patched":
        trainer.model = trainer.get_model(weights=expected.model, cfg=expected.model.yaml, verbose=False)
    vars(trainer).setdefault("hub_session", None)
    python(dist.generate_ddp_command(trainer)[1])
    assert structure(YOLO(tmp_path / "run/weights/last.pt")) == structure(expected)


@pytest.mark.skipif(ultralytics.__version__ == "8.3.253", reason="there, tune() fails for stock models too")
def test_tune_hands_its_trials_our_model(stock_pt, data, tmp_path):
    model = patched(stock_pt)
    model.tune(iterations=1, space={"lr0": (1e-4, 1e-3)}, **settings(data, tmp_path))
    assert structure(YOLO(tmp_path / "run/weights/last.pt")) == structure(model)


# Out


@pytest.mark.parametrize(
    ("form", "options", "size"),
    [
        ("onnx", {}, SIZE),
        ("onnx", {"dynamic": True}, 160),
        ("torchscript", {}, SIZE),
        ("openvino", {"imgsz": 32}, 32),  # MEFE's widest window is then larger than its map
    ],
)
def test_exported_boxes_match(trained_pt, data, form, options, size, monkeypatch):
    if form == "openvino":  # left alone, it picks bf16 where the CPU has it
        core = pytest.importorskip("openvino").Core
        compile_model = core.compile_model

        def in_f32(self, *args, config=None, **kwargs):
            return compile_model(self, *args, config={**(config or {}), "INFERENCE_PRECISION_HINT": "f32"}, **kwargs)

        monkeypatch.setattr(core, "compile_model", in_f32)
    model = YOLO(shutil.copy(trained_pt, "m.pt"))
    exported = YOLO(model.export(format=form, **{"imgsz": SIZE} | options), task="detect")
    expected = boxes(model, data, imgsz=size, conf=1e-4)
    torch.testing.assert_close(boxes(exported, data, imgsz=size, conf=1e-4), expected, atol=2e-3, rtol=0)


def test_the_command_trains_and_saves_predictions_as_yolo_does(stock_pt, data, tmp_path):
    given = settings(data, tmp_path / "with space", pretrained=stock_pt, **MUON)
    words = [f"{key}={value}" for key, value in given.items()]
    main(["yolo", "detect", "train", f"model={write_yaml('m.yaml', ours())}", *words])
    best = tmp_path / "with space/run/weights/best.pt"
    assert list(structure(YOLO(best))) == PLACES
    main(["yolo", "predict", f"model={best}", f"source={photos(data)[0]}", f"project={tmp_path}", "name=seen"])
    assert len(list((tmp_path / "seen").iterdir())) == 1


def test_the_command_reports_bad_input_without_a_traceback():
    with pytest.raises(SystemExit, match="epoks"):
        main(["yolo", "train", "epoks=1"])
    with pytest.raises(SystemExit, match="not 'alfa'"):
        main(["yolo", "train", f"model={write_yaml('m.yaml', ours(alfa=0.5))}", "data=data.yaml"])
