import copy

import pytest
import timm
import torch
import torchvision
from timm.layers import BlurPool2d
from timm.models import resnet as timm_resnet
from torch import nn
from torchvision.models import resnet
from torchvision.models.feature_extraction import create_feature_extractor

import seafec
from seafec import SEAFEC
from tests.parity import error

ONE_EACH = [1, 1, 1, 1]
NARROW = {"layers": ONE_EACH, "channels": (8, 16, 16, 32), "zero_init_last": False}
HOSTS = {
    "torchvision basic": (lambda: resnet.ResNet(resnet.BasicBlock, ONE_EACH), "conv1"),
    "torchvision resnext": (lambda: resnet.ResNet(resnet.Bottleneck, ONE_EACH, groups=8, width_per_group=4), "conv2"),
    "timm basic": (lambda: timm_resnet.ResNet(timm_resnet.BasicBlock, **NARROW), "conv1"),
    "timm basic, anti-aliased": (
        lambda: timm_resnet.ResNet(timm_resnet.BasicBlock, aa_layer=BlurPool2d, **NARROW),
        "conv1",
    ),
    "timm bottleneck, anti-aliased": (
        lambda: timm_resnet.ResNet(timm_resnet.Bottleneck, aa_layer=BlurPool2d, **NARROW),
        "conv2",
    ),
    "timm resnext": (
        lambda: timm_resnet.ResNet(timm_resnet.Bottleneck, cardinality=4, base_width=16, **NARROW),
        "conv2",
    ),
}


def small():
    return timm_resnet.ResNet(timm_resnet.BasicBlock, **NARROW)


def names(report):
    return [row.name for row in report]


@pytest.mark.parametrize("host", HOSTS)
def test_default_targets_keep_the_predictions(host):
    build, conv = HOSTS[host]
    stock, x = build(), torch.randn(4, 3, 64, 64)
    model = copy.deepcopy(stock)
    assert names(seafec.patch(model)) == [f"layer{stage}.0.{conv}" for stage in range(1, 5)]
    for training in (True, False):
        assert error(model.train(training)(x), stock.train(training)(x).double()) < 1e-5


@pytest.mark.parametrize("host", HOSTS)
def test_deep_strides_are_in_the_first_block_of_the_last_two_stages_of_each_resnet(host):
    build, conv = HOSTS[host]
    report = seafec.patch(torch.nn.ModuleList([build(), build()]), targets="deep-strides", weights="reset")
    assert names(report) == [f"{net}.layer{stage}.0.{conv}" for net in (0, 1) for stage in (3, 4)]


def test_deeplabv3():
    stock = torchvision.models.segmentation.deeplabv3_resnet50(num_classes=3, weights_backbone=None).eval()
    model, x = copy.deepcopy(stock), torch.randn(1, 3, 40, 40)
    aspp, deep = [f"classifier.0.convs.{i}.0" for i in (1, 2, 3)], [f"backbone.layer4.{i}.conv2" for i in range(3)]
    assert names(seafec.patch(model, targets="aspp")) == aspp
    assert names(seafec.patch(model, "scarf", "bottlenecks")) == deep
    with torch.no_grad():
        assert error(model(x)["out"], stock(x)["out"].double()) < 1e-5
    assert names(seafec.patch(stock.to("meta"))) == deep + aspp


def test_patterns_predicates_and_the_report():
    model = small()
    stock_count = sum(p.numel() for p in model.parameters())
    assert names(seafec.patch(model, targets=["conv1", "layer[34].*.conv2"])) == [
        "conv1",
        "layer3.0.conv2",
        "layer4.0.conv2",
    ]
    report = seafec.patch(
        small(), "mefe", lambda _, conv: conv.stride == (2, 2) and conv.kernel_size == (3, 3), "reset"
    )
    assert names(report) == ["layer2.0.conv1", "layer3.0.conv1", "layer4.0.conv1"]
    assert report.parameters_before == stock_count
    assert report.parameters_after - stock_count == sum(row.parameters_after - row.parameters_before for row in report)
    assert "layer2.0.conv1  MEFE              1,152" in str(report)


def test_any_model_by_pattern():
    stock, x = timm.create_model("mobilenetv3_small_050").eval(), torch.randn(1, 3, 64, 64)
    model = copy.deepcopy(stock)
    seafec.patch(model, "scarf", "blocks.[12].*.conv_dw")
    assert error(model(x), stock(x).double()) < 1e-5


def test_presets_skip_depthwise_convs():
    model = small()
    model.layer1[0].conv1 = nn.Conv2d(64, 64, 3, groups=64)
    assert "layer1.0.conv1" not in names(seafec.patch(model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": "layer9.*"}, r"no conv matches the target 'layer9\.\*'.*layer1\.0\.conv1"),
        ({"targets": ["layer1.*", "typo"]}, "'typo'"),
        ({"targets": "aspp"}, "no conv matches"),
        ({"targets": []}, "empty"),
        ({"targets": lambda *_: False}, "predicate"),
        ({"targets": "layer*.conv2"}, "cannot replace layer4.0.conv2.*reflect"),
        ({"layer": "mefe"}, "weights='reset'"),
        ({"layer": "conv"}, "layer must be"),
        ({"weights": "random"}, "weights must be"),
        ({"alpha": 2}, "alpha"),
        ({"scale": 3}, "scale"),
        ({"layer": "scarf", "alpha": 0.5}, "alpha"),
    ],
)
def test_a_failed_patch_names_the_cause_and_changes_nothing(arguments, message):
    model = small()
    model.layer4[0].conv2.padding_mode = "reflect"
    before = list(model.modules())
    with pytest.raises((ValueError, TypeError), match=message):
        seafec.patch(model, **arguments)
    assert list(model.modules()) == before


@pytest.mark.parametrize("targets", [None, "*", "layer1.0.conv*"])
def test_patching_twice(targets):
    model = small()
    seafec.patch(model)
    before = list(model.modules())
    with pytest.raises(ValueError, match=r"already patched: layer1\.0\.conv1"):
        seafec.patch(model, targets=targets)
    assert list(model.modules()) == before


@pytest.mark.parametrize("weights", ["keep", "reset"])
def test_dtype_device_mode_and_frozen_weights_are_respected(weights):
    model = small().to("meta", torch.float64)
    model.layer1.requires_grad_(False).eval()
    seafec.patch(model, weights=weights)
    frozen, free = model.layer1[0].conv1, model.layer2[0].conv1
    assert not any(p.requires_grad for p in frozen.parameters()) and not any(m.training for m in frozen.modules())
    assert all(p.requires_grad for p in free.parameters()) and all(m.training for m in free.modules())
    assert {(p.dtype, p.device.type) for p in model.parameters()} == {(torch.float64, "meta")}


def test_patching_under_no_grad_leaves_the_layers_trainable():
    model = small()
    with torch.no_grad():
        seafec.patch(model)
    assert all(p.requires_grad for p in model.parameters())


def test_a_shared_conv_stays_shared():
    conv = nn.Conv2d(4, 4, 3, padding=1)
    model = nn.Sequential(conv, nn.ReLU(), nn.Sequential(conv))
    assert len(seafec.patch(model, targets="0")) == 1
    assert isinstance(model[0], SEAFEC) and model[0] is model[2][0]


def test_tied_weights_are_not_untied():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="tied"):
        seafec.patch(model, targets="0")


def test_torchvision_feature_extractor():
    model, x = small().eval(), torch.randn(1, 3, 32, 32)
    seafec.patch(model, weights="reset")
    features = create_feature_extractor(model, {"layer1.0.conv1": "inner", "fc": "logits"})(x)
    assert features["inner"].shape == (1, 8, 8, 8)
    assert error(features["logits"], model(x).double()) < 1e-5
