"""With no arguments, on models whose blocks no preset knows."""

import copy
from functools import partial

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import seafec
from benchmarks.families import families, sweep
from seafec.deploy.runtime import tensors_in
from tests.parity import error

HOSTS = {
    "tf_efficientnetv2": partial(timm.create_model, "tf_efficientnetv2_b0"),
    "convnext": partial(timm.create_model, "convnext_tiny", depths=(1, 1, 3, 3)),
    "regnet": partial(timm.create_model, "regnetx_002"),
    "mobilevit": partial(timm.create_model, "mobilevit_xxs"),
    "densenet": partial(torchvision.models.DenseNet, block_config=(2, 2, 2, 2)),
    "vgg": lambda: torchvision.models.vgg.make_layers([16, "M", 32, "M", 32, 32, "M", 64, 64]),
    "hf resnet": lambda: transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[64] * 4, depths=[2] * 4)),
    "hf segformer": lambda: transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig()),
    "unet": partial(smp.Unet, "mobilenet_v2", encoder_weights=None),
    "fpn": partial(smp.FPN, "mobilenet_v2", encoder_weights=None),
    "deeplabv3+": partial(smp.DeepLabV3Plus, "mobilenet_v2", encoder_weights=None),
}


def names(report):
    return [row.name for row in report]


def plain(*widths, kind=nn.Conv2d):
    """Three 3x3 convs at each resolution, after a stem."""
    convs = [nn.Conv2d(3, widths[0], 4, 4)]
    for before, width in zip((widths[0], *widths), widths, strict=False):
        convs += [kind(before, width, 3, 2, 1), *(nn.Conv2d(width, width, 3, 1, 1) for _ in range(2))]
    return nn.Sequential(*convs)


@pytest.mark.parametrize("host", HOSTS)
@torch.no_grad()
def test_predictions_are_kept_within_the_budget(host):
    model, x = HOSTS[host]().eval(), torch.randn(1, 3, 64, 64)
    expected = tensors_in(model(x))[0]
    report = seafec.patch(model)
    with seafec.backend("reference"):
        assert error(tensors_in(model(x))[0], expected.double()) < 1e-5
    assert report.parameters_before < report.parameters_after < 1.3 * report.parameters_before


@pytest.mark.parametrize(
    ("family", "name", "outcome"),
    [
        ("timm.mobilenetv3", "tf_mobilenetv3_small_minimal_100", "patched"),
        ("torchvision.shufflenetv2", "shufflenet_v2_x0_5", "patched"),
        ("timm.vision_transformer", "vit_tiny_patch16_224", "refused"),
    ],
)
def test_a_sample_of_the_sweep(tmp_path, family, name, outcome):
    assert sweep(families()[family][name], tmp_path)["outcome"] == outcome


@pytest.mark.parametrize("options", [{}, {"layer": "scarf"}, {"example": torch.empty(1, 3, 32, 32, device="meta")}])
def test_mobilenet_takes_the_first_expanding_conv_of_four_stages(options):
    """A state_dict loads only if these stay."""
    report = seafec.patch(timm.create_model("mobilenetv3_large_100").to("meta"), **options)
    assert names(report) == [f"blocks.{stage}.1.conv_pw" for stage in (1, 2, 3, 5)]


def test_an_unknown_aspp_is_found_and_its_separable_branches_take_scarf():
    model = smp.DeepLabV3Plus("resnet18", encoder_weights=None)
    aspp = [(f"decoder.aspp.0.convs.{index}.0.0", "SCARF") for index in (1, 2, 3)]
    blocks = [(f"encoder.layer{stage}.{index}.conv1", "SEAFEC") for stage in (1, 2, 3, 4) for index in (0, 1)]
    assert [row[:2] for row in seafec.patch(copy.deepcopy(model), targets="aspp")] == aspp
    assert [row[:2] for row in seafec.patch(model)] == blocks + aspp


@given(st.lists(st.sampled_from([8, 24, 64]), min_size=1, max_size=5))
def test_any_stack_gets_one_layer_a_stage_and_draws_no_random_numbers_to_choose(widths):
    model = plain(*widths).to("meta")
    before = torch.get_rng_state()
    stages = [(int(name) - 1) // 3 for name in names(seafec.patch(model))]
    assert 1 <= len(stages) == len(set(stages)) <= 4 and min(stages) >= 0
    assert torch.equal(before, torch.get_rng_state()) and all(module.training for module in model.modules())
    with pytest.raises(ValueError, match="already patched"):
        seafec.patch(model)


class Reads(nn.Sequential):
    def forward(self, x):
        return super().forward(x.to(self[1].weight.dtype))


class Skips(nn.Sequential):
    def forward(self, x):
        return self[2:](F.conv2d(self[0](x), self[1].weight, stride=2)) if len(self) > 3 else self[1](self[0](x))


@pytest.mark.parametrize("host", [Reads, Skips])
def test_a_conv_whose_weight_the_host_reads_is_passed_over(host):
    assert names(seafec.patch(plain(64))) == ["1"]
    model = host(*plain(64))
    assert names(seafec.patch(model)) == ["2"]
    assert model(torch.randn(1, 3, 32, 32)).shape[1] == 64


def test_a_conv_that_pads_as_tensorflow_does_is_passed_over():
    assert names(seafec.patch(plain(64, kind=timm.layers.Conv2dSame))) == ["2"]


def test_blocks_that_merge_for_deployment_are_refused_until_they_have():
    model = timm.create_model("repvit_m0_9").eval()
    with pytest.raises(ValueError, match="reparameterize_model"):
        seafec.patch(model)
    assert len(seafec.patch(timm.utils.reparameterize_model(model))) > 0


@pytest.mark.parametrize(("name", "method"), [("lcnetv2_small", "reparameterize"), ("efficientvim_m1", "fuse")])
def test_blocks_still_merge_around_the_layers(name, method):
    model, x = timm.create_model(name).eval(), torch.randn(1, 3, 128, 128)
    seafec.patch(model)
    with seafec.backend("reference"):
        before = model(x)
        for block in list(model.modules()):
            if hasattr(type(block), method):
                getattr(block, method)()
        assert error(model(x), before.double()) < 1e-4


def test_a_model_with_other_arguments_needs_an_example():
    class Scaled(nn.Sequential):
        def forward(self, x, factor):
            return super().forward(x) * factor

    model = Scaled(*plain(8))
    with pytest.raises(ValueError, match=r"factor.*example="):
        seafec.patch(model)
    assert len(seafec.patch(model, example=(torch.randn(1, 3, 64, 64), 2))) == 1


@pytest.mark.parametrize("bands", [1, 12])
def test_any_bands_and_a_wrapper_without_a_forward_pass(bands):
    wrapper = nn.ModuleDict({"net": timm.create_model("mobilenetv2_050", in_chans=bands)})
    assert len(seafec.patch(wrapper)) >= 3


def test_the_report_counts_multiply_adds():
    model = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6))
    assert seafec.patch(copy.deepcopy(model), targets="0").multiply_adds_before is None
    report = seafec.patch(model, "scarf", "0", example=torch.randn(1, 4, 10, 10))
    assert report.multiply_adds_before == 100 * 4 * 6 * 9
    assert report.multiply_adds_after >= report.multiply_adds_before + 100 * 4 * 81
    assert "21,600" in str(report) and model.training and model[1].num_batches_tracked == 0


@pytest.mark.parametrize("host", ["swin", "vit"])
def test_transformers_take_a_block_that_starts_as_the_identity(host, tmp_path):
    def build():
        torch.manual_seed(0)
        if host == "swin":
            return torchvision.models.SwinTransformer([4, 4], 12, [1, 1], [1, 1], [4, 4], num_classes=2).eval()
        return timm.create_model("test_vit", img_size=(32, 48), num_classes=2).eval()

    def extended():
        model = build()
        if host == "swin":
            model.features[1].append(seafec.SEAFECBlock(12, "NHWC"))
        else:
            model.blocks[1] = nn.Sequential(model.blocks[1], seafec.SEAFECBlock(64, "NLC", grid=(2, 3)))
        return model.eval()

    with pytest.raises(ValueError, match="SEAFECBlock"):
        seafec.patch(build())
    model, x = extended(), torch.randn(2, 3, 32, 48)
    before = model(x)
    assert error(before, build()(x).double()) < 1e-6
    before.square().sum().backward()
    torch.optim.Adam(seafec.added_parameters(model).values(), 0.01).step()
    assert error(model(x), before.double()) > 1e-4
    seafec.save(model, tmp_path / "m.safetensors")
    assert torch.equal(seafec.load(extended(), tmp_path / "m.safetensors")(x), model(x))
    seafec.export_onnx(model, x, tmp_path / "m.onnx", fixed_size=True)  # which checks the file against torch
