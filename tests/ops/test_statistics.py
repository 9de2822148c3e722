"""Batch and instance statistics on the CPU, where the variance is small beside the mean. The inputs are synthetic."""

import copy

import pytest
import torch

import seafec
from seafec.ops.cpu import msea
from tests.parity import error
from tests.twins import randomized


def fused_and_exact(layer, x):
    """The output, the running statistics and the parameters' gradients of a training step."""
    for backend, dtype in ("numba", torch.float32), ("reference", torch.float64):
        twin = copy.deepcopy(layer).to(dtype)
        with seafec.backend(backend):
            y = twin(x.to(dtype))
            y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(dtype))
        gradients = torch.cat([parameter.grad.flatten() for parameter in twin.parameters()])
        yield {"y": y, "gradients": gradients} | {name: t for name, t in twin.named_buffers() if "running" in name}


@pytest.mark.parametrize("arguments", [{}, {"pooling": "grid"}, {"stride": 2, "padding": 0}, {"padding": 3}])
@pytest.mark.parametrize(("mean", "deviation"), [(7, 0), (114.3, 0), (7, 1e-3), (-1000, 1)])
def test_mefe_on_a_flat_batch(arguments, mean, deviation):
    layer, x = randomized(seafec.MEFE(20, 8, **arguments)), mean + deviation * torch.randn(3, 20, 30, 37)
    fused, exact = fused_and_exact(layer, x)
    for name in exact:
        assert error(fused[name], exact[name]) < 1e-4, name


def test_mefe_with_one_frozen_norm():
    layer = randomized(seafec.MEFE(6, 8))
    [*layer.context.values()][1].reduce_norm.eval()
    fused, exact = fused_and_exact(layer, 3 + torch.randn(3, 6, 20, 20))
    assert max(error(fused[name], exact[name]) for name in exact) < 1e-5


def test_scarf_where_some_taps_only_read_the_padding():
    """As in ASPP on a small map."""
    fused, exact = fused_and_exact(randomized(seafec.SCARF(70, 8, dilation=12)), 30 + torch.randn(4, 70, 4, 4))
    assert max(error(fused[name], exact[name]) for name in exact) < 1e-4


def test_scarf_with_edge_filters_on_a_smooth_image():
    layer, ramp = seafec.SCARF(8, 8, padding=0), torch.linspace(0, 200, 40)
    layer.norm.momentum = 1.0
    layer.expand.weight.data -= layer.expand.weight.data.mean((2, 3), keepdim=True)
    x = (ramp[:, None] + ramp) * torch.rand(1, 8, 1, 1) + 0.1 * torch.randn(4, 8, 40, 40)
    fused, exact = fused_and_exact(layer, x)
    torch.testing.assert_close(fused["norm.running_var"].double(), exact["norm.running_var"], rtol=1e-3, atol=0)
    assert error(fused["y"], exact["y"]) < 1e-3


@pytest.mark.parametrize(("mean", "deviation"), [(114.3, 0), (7, 1e-3), (-1000, 1)])
def test_the_instance_norm_on_a_flat_map(mean, deviation):
    x = mean + deviation * torch.randn(2, 61, 50, 20)
    _, statistics = msea.norm_act(x, torch.ones(20), torch.zeros(20), 1e-5, 0.01)
    variance, centre = torch.var_mean(x.double(), (1, 2), correction=0)
    torch.testing.assert_close(statistics[:, 0].double(), centre, rtol=2**-23, atol=0)
    torch.testing.assert_close(statistics[:, 1].double(), (variance + 1e-5).rsqrt(), rtol=1e-5, atol=0)
