from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from seafec import EEBA, MSCA, DiceFocalLoss, MSEANet
from tests import literal

ABLATIONS = {
    "full": ({}, 6_795_074),
    "no MSCA": ({"msca_encoder": False, "msca_decoder": False}, 10_429_698),
    "no MSCA in the encoder": ({"msca_encoder": False}, 6_384_570),
    "no MSCA in the decoder": ({"msca_decoder": False}, 10_840_202),
    "neither MSCA nor EEBA": ({"msca_encoder": False, "msca_decoder": False, "eeba": False}, 9_602_818),
    "no EEBA": ({"eeba": False}, 5_968_194),
}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return MSEANet(3, in_channels=5).eval()


@pytest.mark.parametrize("name", ABLATIONS)
def test_each_ablation_has_its_parameter_count_and_the_literal_output(name):
    flags, count = ABLATIONS[name]
    ours, reference = MSEANet(2, **flags), literal.MSEANet(2, **flags)
    assert sum(p.numel() for p in ours.parameters()) == count
    ours.load_state_dict(reference.state_dict())
    x = torch.randn(2, 3, 64, 96)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), reference(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (2, 37), (31, 33), (32, 32), (65, 7)])
@torch.no_grad()
def test_any_size_is_the_net_on_a_padded_image(net, size):
    x = torch.randn(1, 5, *size)
    logits = net(x)
    assert logits.shape == (1, 3, *size) and logits.is_contiguous()
    padded = F.pad(x, (0, -size[1] % 32, 0, -size[0] % 32), mode="replicate")
    torch.testing.assert_close(logits, net(padded)[..., : size[0], : size[1]])


@torch.no_grad()
def test_an_image_scores_the_same_alone_and_in_a_batch(net):
    x = torch.randn(3, 5, 40, 70)
    torch.testing.assert_close(net(x[1]), net(x)[1], rtol=1e-4, atol=1e-4)


def test_learns_a_synthetic_mask_with_every_parameter():
    model, x = MSEANet(2), F.interpolate(torch.randn(1, 3, 6, 6), size=40, mode="bilinear")
    optimiser, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    for _ in range(6):
        optimiser.zero_grad()
        loss = DiceFocalLoss()(model(x), x[:, 1] > 0.3)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(("size", "halved"), [((1, 1), (1, 1)), ((1, 5), (1, 2)), ((7, 2), (3, 1))])
def test_blocks_take_tiny_maps(size, halved):
    x = torch.randn(1, 6, *size)
    assert MSCA(6, 8)(x).shape == (1, 8, *size)
    assert EEBA(6)(x).shape == (1, 6, *halved)


def test_stored_blocks_give_their_stored_output():
    stored = load_file(Path(__file__).parents[1] / "stored" / "msca_eeba.safetensors")
    x, expected = stored.pop("input"), stored.pop("output")
    blocks = torch.nn.Sequential(MSCA(3, 8), EEBA(8))
    blocks.load_state_dict(stored)
    torch.testing.assert_close(blocks(x), expected)


def test_bad_arguments_are_named(net):
    with pytest.raises(ValueError, match="multiple of 4, not 10"):
        MSCA(3, 10)
    with pytest.raises(ValueError, match="num_classes"):
        MSEANet(-1)
    with pytest.raises(ValueError, match=r"5 bands.*\(1, 32, 32, 5\)"):
        net(torch.randn(1, 32, 32, 5))
