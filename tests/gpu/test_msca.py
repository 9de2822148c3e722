"""MSCA's inference kernels against the literal block."""

import copy

import pytest
import torch
from torch import nn

import seafec
from tests import literal
from tests.gpu.compare import DEVICE, error, needs_cuda


def pair(ours, twin):
    with torch.no_grad():
        for part in ours.modules():
            if isinstance(part, nn.InstanceNorm2d):
                part.weight.uniform_(0.5, 1.5), part.bias.normal_(0, 0.2)
    twin.load_state_dict(ours.state_dict())
    return ours.to(DEVICE), twin.to(DEVICE).double()


@pytest.mark.parametrize(
    ("shape", "width", "layout"),
    [
        ((2, 3, 11, 14), 32, torch.contiguous_format),
        pytest.param((3, 40, 37, 50), 96, torch.channels_last, marks=needs_cuda),
        pytest.param((2, 1024, 2, 1), 512, torch.channels_last, marks=needs_cuda),
    ],
)
def test_block(shape, width, layout, monkeypatch):
    ours, twin = pair(seafec.MSCA(shape[1], width), literal.MSCA(shape[1], width))
    x = torch.randn(shape).to(DEVICE, memory_format=layout)
    with torch.no_grad():
        expected = twin(x.double())
        monkeypatch.delattr(nn.Conv2d, "_conv_forward")
        with seafec.backend("triton"):
            y = ours.to(memory_format=layout)(x)
    assert error(y, expected) < (1e-5 if shape[2] > 2 else 1e-3)  # a norm over two pixels magnifies rounding
    assert y.is_contiguous(memory_format=layout)


def test_a_rewritten_conv_is_honoured():
    ours, twin = pair(seafec.MSCA(3, 32), literal.MSCA(3, 32))
    for block in (ours, twin):
        block.second[0].dilation = block.second[0].padding = (2, 2)
    x = torch.randn(1, 3, 6, 7).to(DEVICE)
    with torch.no_grad(), seafec.backend("triton"):
        assert error(ours(x), twin(x.double())) < 1e-5


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_network_is_as_accurate_as_the_literal_one(dtype):
    ours, twin = pair(seafec.MSEANet(3), literal.MSEANet(3))
    x = torch.randn(2, 3, 256, 160, device=DEVICE)
    with torch.no_grad():
        expected = twin(x.double())
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32), seafec.backend("triton"):
            y, theirs = ours(x), copy.deepcopy(twin).float()(x)
    assert y.dtype == dtype
    assert error(y, expected) < max(1e-5, 3 * error(theirs, expected))
