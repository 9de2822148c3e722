import copy
import pickle

import pytest
import timm
import torch
from safetensors.torch import save_file

import seafec
from seafec import MSEANet

ENCODERS = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},  # no map at half size
    "test_vit": {"dynamic_img_size": True},  # every map at one size
    "swin_tiny_patch4_window7_224": {"img_size": (64, 96), "embed_dim": 24, "depths": (1, 1, 1, 1)},  # channels last
}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return MSEANet(3, 5, encoder="test_resnet", encoder_options={"zero_init_last": False}).eval()


@pytest.mark.parametrize("name", ENCODERS)
def test_any_backbone_gives_full_size_logits_and_trains_every_parameter(name):
    net = MSEANet(3, 5, encoder=name, encoder_options=ENCODERS[name])
    with seafec.backend("reference"):
        logits = net(torch.randn(2, 5, 50, 70))
    assert logits.shape == (2, 3, 50, 70) and logits.is_contiguous()
    logits.square().mean().backward()
    assert [name for name, parameter in net.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("shape", [(2, 5, 64, 96), (5, 33, 47), (1, 5, 5, 7)])
@torch.no_grad()
def test_the_fused_blocks_agree_with_the_reference_path(net, shape):
    x = torch.randn(shape)
    with seafec.backend("reference"):
        expected = net(x)
    assert expected.shape == (*shape[:-3], 3, *shape[-2:])
    torch.testing.assert_close(net(x), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bands", [1, 3, 6])
def test_pretrained_weights_load_for_any_bands(tmp_path, bands):
    stock = timm.create_model("resnet10t")
    save_file(stock.state_dict(), tmp_path / "weights.safetensors")
    source = {"pretrained_cfg_overlay": {"file": str(tmp_path / "weights.safetensors")}}
    encoder = MSEANet(2, bands, encoder="resnet10t", pretrained=True, encoder_options=source).encoder
    grey = torch.randn(1, 1, 32, 32)
    expected = stock.eval().forward_features(grey.expand(-1, 3, -1, -1))
    torch.testing.assert_close(encoder.eval()(grey.expand(-1, bands, -1, -1))[-1], expected, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_copies_pickles_and_onnx_files_compute_the_same(net, tmp_path):
    import onnxruntime

    x = torch.randn(3, 5, 70, 45)
    expected = net(x)
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        torch.testing.assert_close(twin(x), expected)
    session = onnxruntime.InferenceSession(seafec.export_onnx(net, torch.randn(1, 5, 64, 64), tmp_path / "net.onnx"))
    torch.testing.assert_close(torch.tensor(session.run(None, {"image": x.numpy()})[0]), expected, rtol=1e-3, atol=1e-3)


def test_the_ablations_and_features_in_another_dtype():
    net = MSEANet(0, encoder="test_resnet", msca_decoder=False, eeba=False, dtype=torch.float64)
    assert not any(isinstance(part, (seafec.MSCA, seafec.EEBA)) for part in net.modules())
    assert net(torch.randn(2, 3, 40, 40, dtype=torch.float64)).shape == (2, 32, 40, 40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pretrained": True}, "need an encoder"),
        ({"encoder": "test_resnet", "msca_encoder": False}, "needs none"),
        ({"encoder": "resnet81"}, "cannot build 'resnet81'"),
        ({"encoder": "test_resnet", "encoder_options": {"out_indices": (4,)}}, "at least two maps"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        MSEANet(2, **options)


@torch.no_grad()
def test_features_far_larger_than_in_training_do_not_blow_up_the_logits():
    torch.manual_seed(0)
    net = MSEANet(3, encoder="test_resnet", encoder_options={"zero_init_last": False})
    x = torch.randn(4, 3, 64, 64)
    for _ in range(30):  # settles the running statistics
        net(x)
    usual = net.eval()(x).abs().max()
    net.encoder.register_forward_hook(lambda module, inputs, maps: [*maps[:-1], 1000 * maps[-1]])
    assert net(x).abs().max() < 2 * usual


@pytest.mark.parametrize("large", [False, True])
def test_msca_with_batch_norm_counts_each_batch_once_and_matches_its_equation(monkeypatch, large):
    if large:
        monkeypatch.setattr("seafec.ops.lean.LARGE", 1)
    torch.manual_seed(0)
    block, x = seafec.MSCA(6, 8, norm="batch"), torch.randn(3, 6, 9, 11)
    twin = pickle.loads(pickle.dumps(block)).double()
    y, expected = block(x), twin.reference(x.double())
    for output in y, expected:
        output.square().sum().backward()
    torch.testing.assert_close(y, expected.float())
    torch.testing.assert_close(block.first[0].weight.grad, twin.first[0].weight.grad.float(), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(block.state_dict(), twin.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-6)
    with torch.no_grad():
        torch.testing.assert_close(block.eval()(x), twin.eval()(x.double()).float())


def test_an_unknown_norm_is_refused():
    with pytest.raises(ValueError, match="'instance' or 'batch'"):
        seafec.MSCA(4, 8, norm="group")
