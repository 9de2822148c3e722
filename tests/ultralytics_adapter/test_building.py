"""Yaml in, model out."""

import importlib
import re
from pathlib import Path

import pytest
import torch
import ultralytics
import yaml
from torch.utils.flop_counter import FlopCounterMode
from ultralytics import YOLO
from ultralytics.nn import tasks
from ultralytics.nn.modules import Bottleneck

import seafec
import seafec.integrations.ultralytics as adapter
from seafec.integrations.ultralytics import SeafecConv, write_config
from seafec.integrations.ultralytics.conv import our_layers
from seafec.integrations.ultralytics.versions import check_version
from seafec.patching.targets import named_convs
from tests.ultralytics_adapter.tiny import ROOT, ours, outputs, structure, table, write_yaml

FAMILIES = ["yolov8", "yolo11", "yolo26"]


def needs_family(family):
    if family == "yolo26" and not hasattr(tasks, "Segment26"):
        pytest.skip("YOLO26 came with Ultralytics 8.4")


def parsed(path):
    with torch.device("meta"):
        return tasks.parse_model(tasks.yaml_model_load(path), 3, verbose=False)


def conv_shapes(layers):
    return {name: (c.in_channels, c.out_channels, c.kernel_size, c.stride) for name, c in named_convs(layers)}


@pytest.mark.parametrize("scale", "nsmlx")
@pytest.mark.parametrize("family", FAMILIES)
def test_width_and_depth_scale_as_the_stock_model_does(family, scale):
    needs_family(family)
    stock, stock_saved = parsed(f"{family}{scale}.yaml")
    layers, saved = parsed(write_config(family + scale, "any-name.yaml"))
    assert conv_shapes(layers) == conv_shapes(stock) and saved == stock_saved
    bottlenecks = [name for name, module in stock[:9].named_modules() if isinstance(module, Bottleneck)]
    assert list(our_layers(layers)) == [f"{name}.cv1.conv" for name in bottlenecks]
    assert [(layer.i, layer.f) for layer in layers] == [(layer.i, layer.f) for layer in stock]
    assert all(layer.np == sum(p.numel() for p in layer.parameters()) for layer in layers)


@pytest.mark.parametrize("task", ["", "-seg", "-cls", "-pose", "-obb"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_task_builds_and_keeps_the_stock_outputs(family, task, monkeypatch):
    needs_family(family)
    monkeypatch.setattr(tasks, "model_info", lambda *_, **__: None)  # a classifier counts FLOPs whenever it is built
    name = f"{family}n{task}"
    stock = YOLO(f"{name}.yaml")
    model = YOLO(write_config(name, "model.yaml", placement="blocks" if task in ("", "-cls", "-obb") else "two-convs"))
    model.model.load(stock.model)
    assert model.task == stock.task and len(structure(model)) >= 2
    assert model.model.stride.tolist() == stock.model.stride.tolist()
    torch.testing.assert_close(outputs(model), outputs(stock), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["SEAFEC", "SCARF", "MEFE"])
def test_our_layers_go_where_conv_does(name):
    content = table(name)
    content["backbone"].insert(2, [-1, 2, name, [16, 5, 1, None, 2, 1, False]])
    content["head"][0][0] = [5]
    model = YOLO(write_yaml("m.yaml", content))
    first, repeated = model.model.model[1], model.model.model[2]
    assert type(first) is SeafecConv and type(first.conv) is getattr(seafec, name)
    assert (first.i, first.f, first.type, first.conv.stride) == (1, -1, name, (2, 2))
    assert [(m.conv.kernel_size, m.conv.groups, type(m.act)) for m in repeated] == [((5, 5), 2, torch.nn.Identity)] * 2
    assert outputs(model, training=True).isfinite().all()


def test_options_reach_the_layers():
    model = YOLO(write_yaml("m.yaml", ours(scales=[1, 4], pooling="grid", alpha=0.3, weights="keep")))
    found = [(a["scales"], a["pooling"], a["alpha"], a["norm"]) for _, a in structure(model).values()]
    assert found == [((1, 4), "grid", 0.3, False)] * 3
    model = YOLO(write_yaml("m.yaml", table(c2f="C2f_SEAFEC", layer="scarf", norm=False)))
    assert [(kind, arguments["norm"]) for kind, arguments in structure(model).values()] == [("SCARF", False)]


def test_options_without_braces_count_too():
    content = table()
    content["backbone"][1] = yaml.safe_load("[-1, 1, SEAFEC, [16, 3, 2, alpha: 0.3, scales: [2, 4]]]")
    ((_, arguments),) = structure(YOLO(write_yaml("m.yaml", content))).values()
    assert (arguments["alpha"], arguments["scales"]) == (0.3, (2, 4))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ours(scale=[3]), "model.1.conv.*not 'scale'"),
        (ours(alpha=1.5), "model.1.conv.*alpha"),
        (ours(weights="kept"), "'keep' or 'reset'"),
        (table("SCARF", scales=[3]), "SCARF takes"),
        (table("MEFE", weights="keep"), "cannot keep"),
        (table(c2f="C2f_SEAFEC", layer="rfa"), "layer must be one of"),
        (table() | {"seafec": {"model.9.conv": {}}}, "no conv of that name"),
    ],
)
def test_a_bad_yaml_is_refused_with_its_place(content, message):
    with pytest.raises(ValueError, match=message):
        YOLO(write_yaml("m.yaml", content))


def test_stock_models_are_untouched():
    def built(parse):
        torch.manual_seed(0)
        return parse(tasks.yaml_model_load("yolo11n.yaml"), 3, verbose=False)[0]

    wrapped, original = built(tasks.parse_model), built(tasks.parse_model.__wrapped__)
    assert repr(wrapped) == repr(original) and [m.type for m in wrapped] == [m.type for m in original]
    torch.testing.assert_close(wrapped.state_dict(), original.state_dict(), atol=0, rtol=0)


def test_importing_twice_wraps_once_and_the_alias_follows():
    before = tasks.parse_model, tasks.BaseModel.load
    importlib.reload(adapter)
    assert (tasks.parse_model, tasks.BaseModel.load) == before
    assert ultralytics.nn.parse_model is tasks.parse_model


def test_a_version_that_cannot_be_hooked_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(ultralytics, "__version__", "8.3.99")
    with pytest.raises(ImportError, match=r"8\.3\.99 is too old"):
        check_version()
    monkeypatch.setattr(ultralytics, "__version__", "9.0.0")
    monkeypatch.setattr(tasks, "parse_model", lambda config: None)
    with pytest.raises(ImportError, match=r"9\.0\.0.*parse_model"):
        check_version()


@pytest.mark.parametrize("family", ["yolov8", "yolo11"])
@pytest.mark.parametrize(("suffix", "placement"), [("", "blocks"), ("-two-convs", "two-convs")])
def test_the_ready_files_are_what_write_config_writes(family, suffix, placement):
    ready = ROOT / "integrations" / "ultralytics"
    written = write_config(family, "m.yaml", placement=placement).read_text()
    assert (ready / f"{family}-seafec{suffix}.yaml").read_text() == written
    Path(f"{family}-seafec.yaml").write_text(written)
    layers = parsed(f"{family}s-seafec.yaml")[0]  # the name picks the scale
    assert conv_shapes(layers) == conv_shapes(parsed(f"{family}s.yaml")[0])
    if placement == "two-convs":
        assert list(our_layers(layers)) == ["1.conv", "16.conv" if family == "yolov8" else "17.conv"]


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_deep_strides_are_the_convs_into_p4_and_p5(name):
    assert list(our_layers(parsed(write_config(name, "m.yaml", placement="deep-strides"))[0])) == ["5.conv", "7.conv"]
    report = seafec.patch(YOLO(f"{name}.yaml").model, targets="deep-strides")
    assert [row.name for row in report] == ["model.5.conv", "model.7.conv"]


@pytest.mark.parametrize(
    ("model", "path", "options", "message"),
    [
        ("yolo11s", "yolo11n-mine.yaml", {}, "contradicts"),
        ("yolo99n", "m.yaml", {}, "no model 'yolo99n'"),
        ("yolo11n", "m.txt", {}, r"\.yaml"),
        ("yolov5n", "m.yaml", {}, "no layer for the placement"),
        ("yolo11n", "m.yaml", {"placement": "neck"}, "blocks, two-convs"),
        ("yolo11n", "m.yaml", {"layer": "rfa"}, "seafec, scarf, mefe"),
        ("yolo11n", "m.yaml", {"scales": [3, 3]}, "different pool sizes"),
        ("yolo11n", "m.yaml", {"pooling": "grid}]]\nnc: 1"}, "pooling must be"),
    ],
)
def test_write_config_refuses_and_writes_nothing(model, path, options, message):
    with pytest.raises(ValueError, match=message):
        write_config(model, path, **options)
    assert not Path(path).exists()


def test_a_renamed_file_cannot_change_its_scale():
    write_config("yolo11s", "m.yaml").rename("yolo11n-mine.yaml")
    with pytest.raises(ValueError, match="holds scale s alone"):
        YOLO("yolo11n-mine.yaml")


@pytest.mark.parametrize("options", [{"weights": "keep"}, {"weights": "reset", "pooling": "grid", "scales": (7, 11)}])
def test_info_counts_the_true_flops(options):
    model = YOLO(write_yaml("m.yaml", ours(**options))).model.eval()
    elementwise = []  # Ultralytics' convention: four multiply-adds a value for a norm, one for a PReLU
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_hook(lambda _, __, y: elementwise.append(8 * y.numel()))
        elif isinstance(module, torch.nn.PReLU):
            module.register_forward_hook(lambda _, __, y: elementwise.append(2 * y.numel()))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.rand(1, 3, 256, 256))
    true = (counter.get_total_flops() + sum(elementwise)) / 1e9
    assert model.info(imgsz=256)[3] == pytest.approx(true, rel=1e-3)


def test_no_doc_sends_users_to_pypi_for_seafec():
    assert not re.search(r"pip install\W+seafec(?!\S* @ git)", (ROOT / "docs" / "ultralytics.md").read_text())
