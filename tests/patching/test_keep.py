"""A layer that took over a conv computes what the conv did, and can then learn."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

import seafec
from seafec import SCARF, SEAFEC
from tests.parity import cases, error
from tests.twins import literal_model

CONV_ARGUMENTS = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "bias"


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("training", [True, False])
@given(cases())
def test_from_conv_is_exact_for_any_sign(backend, training, case):
    arguments, shape = case
    conv = nn.Conv2d(**{name: arguments[name] for name in CONV_ARGUMENTS}).train(training)
    x = (5 * torch.randn(shape) - 2).requires_grad_()
    expected = conv(x)
    for layer in (SEAFEC.from_conv(conv, alpha=arguments["alpha"]), SCARF.from_conv(conv)):
        with seafec.backend(backend):
            y = layer(x)
        assert layer.training == training
        assert error(y, expected.double()) < 1e-6
        ours, theirs = (torch.autograd.grad(z.square().sum(), x, retain_graph=True)[0] for z in (y, expected))
        assert error(ours, theirs.double()) < 2e-6


def test_weight_decay_and_half_precision_do_not_erode_the_function():
    conv, x = nn.Conv2d(8, 8, 3, padding=1).half().float(), torch.randn(2, 8, 9, 9)
    layer = SEAFEC.from_conv(conv, alpha=0.6)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name not in ("scarf.project.weight", "bias"):
                parameter.mul_(0.5)
    restored = SEAFEC(8, 8, bias=True, norm=False)
    restored.load_state_dict({name: tensor.half() for name, tensor in layer.state_dict().items()})
    assert error(restored(x), conv(x).double()) < 1e-6


def test_a_short_fine_tune_moves_every_parameter_as_the_literal_layers_would():
    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3)
    seafec.patch(model, targets="layer[12].*.conv1")
    twin, before = literal_model(model), copy.deepcopy(model.state_dict())
    x, labels = torch.randn(8, 3, 48, 48), torch.arange(8) % 3
    losses = []
    for network in (model, twin):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.003, momentum=0.9)
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(network(x), labels))
            losses[-1].backward()
            optimizer.step()
    assert losses[3] < losses[0] / 2
    torch.testing.assert_close(losses[:4], losses[4:], rtol=1e-2, atol=0)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    assert [name for name, p in model.named_parameters() if torch.equal(p, before[name])] == []


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("conv", "message"),
    [
        (lambda: nn.Conv2d(4, 4, 2), "odd"),
        (lambda: nn.Conv2d(4, 4, (1, 3)), "equal pair"),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), "reflect"),
        (lambda: Doubled(4, 4, 3), "other than a plain Conv2d"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)), "parametrization"),
        (lambda: nn.LazyConv2d(4, 3), "lazy"),
    ],
)
def test_convs_that_cannot_be_kept_are_refused(conv, message):
    with pytest.raises(ValueError, match=message):
        SEAFEC.from_conv(conv())


def test_the_papers_structure_cannot_keep_weights():
    with pytest.raises(ValueError, match="norm=False"):
        SEAFEC.from_conv(nn.Conv2d(4, 4, 3), norm=True)
