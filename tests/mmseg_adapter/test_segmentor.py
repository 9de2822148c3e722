import copy
from pathlib import Path

import mmseg
import pytest
import torch
from mmcv.cnn import fuse_conv_bn
from mmengine.config import Config
from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from mmengine.runner import load_checkpoint
from mmseg.registry import MODELS
from torch import nn
from torch.testing import assert_close

import seafec
from tests.mmseg_adapter import tiny

IMAGE = torch.randn(2, 3, 40, 56, generator=torch.Generator().manual_seed(0))
PATCHES = [
    {"targets": "aspp"},
    {"targets": "bottlenecks", "layer": "scarf"},
    {"targets": ["backbone.layer1.*.conv2", "decode_head.bottleneck.conv", "decode_head.conv_seg"]},
]
RESET = [{"targets": ["aspp", "bottlenecks"], "weights": "reset", "layer": x} for x in ("seafec", "scarf", "mefe")]


def build(config, seed=0):
    torch.manual_seed(seed)
    model = MODELS.build(config)
    model.init_weights()
    return model.eval()


@torch.no_grad()
def trained(model):
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    for _ in range(3):
        model.train()(IMAGE)
    return model.eval()


def layers(model):
    ours = [n for n, module in model.named_modules() if isinstance(module, seafec.SEAFEC | seafec.SCARF | seafec.MEFE)]
    return [name for name in ours if name.rpartition(".")[0] not in ours]


def test_presets():
    assert layers(build(tiny.deeplab(targets="aspp"))) == [f"decode_head.aspp_modules.{i}.conv" for i in (1, 2)]
    assert layers(build(tiny.deeplab(targets="deep-strides"))) == [f"backbone.layer{i}.0.conv2" for i in (3, 4)]
    assert layers(build(tiny.deeplab(targets="bottlenecks"))) == [f"backbone.layer4.{i}.conv2" for i in range(3)]


def test_no_match_is_an_error():
    with pytest.raises(ValueError, match="nowhere"):
        MODELS.build(tiny.deeplab(targets="nowhere.*"))


def test_the_papers_model_has_its_size():
    config = Config.fromfile(tiny.CONFIGS / "deeplabv3_seafec.py").model
    config.type = "EncoderDecoder"
    del config["patch"]
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in MODELS.build(config).parameters())
    # torchvision's head, which gives the paper's 39,634,243, also has a 1x1 conv and its norm after the branches.
    assert count == 39_634_243 - (1280 + 256 * 9) * 256 - 512 + 1280 * 9 * 256


@pytest.mark.parametrize("patch", PATCHES)
def test_a_seed_gives_the_stock_models_start(patch):
    stock = build(tiny.deeplab())
    next_number = torch.rand(1)
    patched = build(tiny.deeplab(**patch))
    assert torch.rand(1) == next_number
    assert_close(patched(IMAGE), stock(IMAGE), rtol=1e-4, atol=1e-4)


def test_a_pretrained_backbone_keeps_its_predictions_and_the_optimiser_its_parameters(tmp_path):
    stock = trained(build(tiny.deeplab(), seed=1))
    torch.save(stock.backbone.state_dict(), tmp_path / "backbone.pth")
    config = tiny.deeplab(targets="bottlenecks")
    config.backbone.init_cfg = {"type": "Pretrained", "checkpoint": str(tmp_path / "backbone.pth")}
    model = MODELS.build(config).eval()
    before = list(model.parameters())
    model.init_weights()
    model.init_weights()
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert_close(model.backbone(IMAGE), stock.backbone(IMAGE), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("patch", PATCHES)
def test_a_whole_stock_checkpoint_keeps_its_predictions(tmp_path, patch):
    stock = trained(build(tiny.deeplab(), seed=1))
    torch.save({"state_dict": stock.state_dict()}, tmp_path / "stock.pth")
    model = trained(build(tiny.deeplab(**patch)))
    load_checkpoint(model, str(tmp_path / "stock.pth"), strict=True)
    assert_close(model(IMAGE), stock(IMAGE), rtol=1e-4, atol=1e-4)
    config = tiny.deeplab(**patch)
    config.init_cfg = {"type": "Pretrained", "checkpoint": str(tmp_path / "stock.pth")}
    assert_close(build(config)(IMAGE), stock(IMAGE), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("patch", RESET)
def test_fresh_layers_survive_init_cfg_and_a_stock_checkpoint(patch):
    model = MODELS.build(tiny.deeplab(**patch))
    reset = {name: copy.deepcopy(model.get_submodule(name).state_dict()) for name in layers(model)}
    model.init_weights()
    model.load_state_dict(build(tiny.deeplab()).state_dict())
    assert len(reset) == 5
    assert_close({name: model.get_submodule(name).state_dict() for name in reset}, reset)


@pytest.mark.parametrize("other", [{"targets": "aspp"}, {"targets": "bottlenecks", "weights": "reset"}])
def test_a_checkpoint_of_another_patch_is_refused(tmp_path, other):
    torch.save(build(tiny.deeplab(targets="bottlenecks")).state_dict(), tmp_path / "ours.pth")
    with pytest.raises((RuntimeError, ValueError), match=r"backbone\.layer4\.0\.conv2"):
        load_checkpoint(build(tiny.deeplab(**other)), str(tmp_path / "ours.pth"))


def test_our_checkpoint_is_not_dropped_as_a_pretrained_backbone(tmp_path):
    config = tiny.deeplab(targets="bottlenecks")
    torch.save(build(config).backbone.state_dict(), tmp_path / "ours.pth")
    config.backbone.init_cfg = {"type": "Pretrained", "checkpoint": str(tmp_path / "ours.pth")}
    with pytest.raises(RuntimeError, match="load_from"):
        build(config)


@pytest.mark.parametrize("patch", [*PATCHES[:2], *RESET])
def test_host_rewrites_keep_the_predictions(patch):
    model = trained(build(tiny.deeplab(**patch)))
    expected = model(IMAGE)
    synchronised = convert_sync_batchnorm(copy.deepcopy(model))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in synchronised.modules())
    for rewritten in revert_sync_batchnorm(synchronised), fuse_conv_bn(model):
        assert_close(rewritten.eval()(IMAGE), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("patch", [PATCHES[0], *RESET])
def test_every_parameter_is_used_as_ddp_needs(patch):
    model = build(tiny.deeplab(**patch)).train()
    model(IMAGE).sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(("processes", "kind"), [(1, nn.BatchNorm2d), (2, nn.SyncBatchNorm)])
def test_norm_cfg_reaches_the_norms_in_our_layers(monkeypatch, processes, kind):
    monkeypatch.setattr("seafec.integrations.mmseg.segmentor.get_world_size", lambda: processes)
    config = tiny.deeplab(targets="aspp", weights="reset")
    config.decode_head.norm_cfg = {"type": "SyncBN"}
    layer = build(config).decode_head.aspp_modules[1].conv
    norms = [module for module in layer.modules() if hasattr(module, "running_mean")]
    assert norms
    assert all(isinstance(norm, kind) for norm in norms)


def test_three_lines_override_a_config_of_mmsegs_own(tmp_path):
    stock = Path(mmseg.__file__).parent / ".mim/configs/_base_/models/deeplabv3_r50-d8.py"
    (tmp_path / "mine.py").write_text(
        f"_base_ = {str(stock)!r}\n"
        'custom_imports = dict(imports=["seafec.integrations.mmseg"])\n'
        'model = dict(type="SEAFECEncoderDecoder", patch=dict(targets=["aspp", "bottlenecks"]))\n'
    )
    with torch.device("meta"):
        assert len(layers(MODELS.build(Config.fromfile(tmp_path / "mine.py").model))) == 6


def test_another_encoder_decoder():
    head = {"type": "FCNHead", "in_channels": 4, "channels": 4, "num_classes": 3, "norm_cfg": {"type": "BN"}}
    unet = {"type": "UNet", "base_channels": 4, "num_stages": 2, "strides": (1, 1), "downsamples": (True,)}
    unet |= {"enc_num_convs": (1, 1), "dec_num_convs": (1,), "enc_dilations": (1, 1), "dec_dilations": (1,)}
    config = {"type": "EncoderDecoder", "backbone": unet, "decode_head": head}
    stock = trained(build(config))
    model = build({**config, "type": "SEAFECEncoderDecoder", "patch": {"targets": "backbone.encoder.*"}})
    model.load_state_dict(stock.state_dict())
    assert len(layers(model)) == 2
    assert_close(model(IMAGE), stock(IMAGE), rtol=1e-4, atol=1e-4)


def test_msea_net_is_the_package_model():
    model = build(Config.fromfile(tiny.CONFIGS / "msea_net.py").model)
    plain = seafec.MSEANet(2).eval()
    head = {f"head.{name}": value for name, value in model.decode_head.conv_seg.state_dict().items()}
    plain.load_state_dict(model.backbone.net.state_dict() | head)
    assert_close(model(IMAGE), plain(IMAGE))
