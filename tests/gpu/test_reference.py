"""The reference path on CUDA, whose ops are not the CPU's."""

import copy

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import seafec
from seafec.check.parity import mismatches, randomized, step
from tests.gpu.watch import needs_cuda
from tests.parity import assert_layer_matches_literal, assert_matches_literal, cases

pytestmark = needs_cuda


@given(cases(), st.booleans(), st.booleans())
def test_random_layers(case, training, channels_last):
    assert_matches_literal("reference", *case, training=training, channels_last=channels_last, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    layer = randomized(seafec.SEAFEC(16, 24, stride=2)).cuda()
    assert_layer_matches_literal("reference", layer, (4, 16, 21, 18), autocast=dtype, coarse=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_msea_net_has_the_cpus_gradients(layout):
    net, x = seafec.MSEANet(3).double(), torch.randn(2, 3, 48, 64, dtype=torch.float64)
    on_gpu = step(copy.deepcopy(net).to("cuda", memory_format=layout), x.to("cuda", memory_format=layout))
    assert mismatches(on_gpu, step(net, x)) == {}


def test_a_model_is_patched_and_saved_where_it_is(tmp_path):
    model, x = torchvision.models.resnet18().cuda().eval(), torch.randn(2, 3, 64, 64, device="cuda")
    expected = model(x)
    seafec.patch(model)
    seafec.save(model, tmp_path / "model.safetensors")
    loaded = seafec.load(torchvision.models.resnet18().cuda(), tmp_path / "model.safetensors")
    torch.testing.assert_close(loaded.eval()(x), expected, atol=1e-4, rtol=1e-4)
