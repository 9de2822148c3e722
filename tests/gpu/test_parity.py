"""The Triton backend against the literal layers."""

import random

import pytest
import torch

import seafec
from seafec import MEFE, SCARF, SEAFEC
from tests.gpu.compare import (
    assert_as_accurate_as_literal,
    assert_matches_literal,
    error,
    make,
    needs_cuda,
    twin_of,
)

CASES = {
    "paper": (SEAFEC, (3, 7, 8, 4), 5, {"bias": True}),
    "kept": (SEAFEC, (2, 18, 9, 8), 6, {
        "stride": 2, "dilation": 3, "padding": 1, "groups": 2, "norm": False, "pooling": "grid", "scales": (2, 5)
    }),
    "dilated": (SCARF, (2, 8, 5, 5), 8, {"dilation": 2, "channels_last": True}),
    "pointwise": (SCARF, (5, 3, 23, 19), 70, {"kernel_size": 1, "stride": 2, "padding": 1}),
    "padded": (MEFE, (3, 8, 9, 12), 8, {"stride": 2, "padding": 2, "scales": (1, 4), "channels_last": True}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_training(name):
    kind, shape, outputs, arguments = CASES[name]
    assert_matches_literal(*make(kind, shape, outputs, **arguments))


def test_frozen_norms_and_one_value_per_channel():
    layer, x = make(SEAFEC, (1, 6, 7, 3), 4, scales=(1, 7))
    for norm in (layer.scarf.norm, layer.mefe.context["window1"].spread_norm):
        norm.eval()
    assert_matches_literal(layer, x)


def test_inference_keeps_a_nan_within_its_image():
    layer, x = make(SEAFEC, (2, 8, 5, 4), 8, channels_last=True)
    x[1, 3, 2, 2] = torch.nan
    with torch.inference_mode(), seafec.backend("triton"):
        y = layer.eval()(x)
        assert error(y[:1], twin_of(layer).double()(x[:1].double())) < 1e-5
    assert y[1].isnan().any() and y.is_contiguous(memory_format=torch.channels_last)


def test_batch_statistics_survive_a_large_mean():
    layer, x = make(SCARF, (4, 3, 6, 5), 4, padding=0)
    twin = twin_of(layer).double()
    with torch.no_grad(), seafec.backend("triton"):
        layer(x + 1000), twin((x + 1000).double())
    assert error(layer.norm.running_var, twin.norm.running_var) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=needs_cuda)])
def test_autocast(dtype):
    """The interpreter truncates to bfloat16 where a GPU rounds."""
    assert_as_accurate_as_literal(*make(SEAFEC, (4, 8, 12, 6), 8, stride=2, scales=(2,)), autocast=dtype)


@needs_cuda
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(seed):
    draw = random.Random(seed)
    groups, dilation = draw.choice([1, 1, 1, 2, 3]), draw.choice([1, 1, 2, 3])
    padding = draw.choice([dilation, dilation, 0, dilation + 1])
    sides = [2 * max(dilation - padding, 0) + draw.randint(2, 23) for _ in range(2)]
    layer, x = make(
        SEAFEC,
        (draw.randint(4, 5), groups * draw.randint(2, 20), *sides),
        groups * draw.randint(1, 30),
        stride=draw.randint(1, 3),
        padding=padding,
        dilation=dilation,
        groups=groups,
        pooling=draw.choice(["window", "window", "grid"]),
        norm=draw.random() < 0.5,
        channels_last=draw.random() < 0.5,
    )
    assert_matches_literal(layer.train(draw.random() < 0.7), x)


@needs_cuda
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "tf32"])
@pytest.mark.parametrize(("shape", "outputs", "stride"), [((32, 64, 56, 56), 64, 1), ((70, 256, 14, 14), 512, 2)])
def test_large_shapes(shape, outputs, stride, precision):
    layer, x = make(SEAFEC, shape, outputs, stride=stride, channels_last=stride == 2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"):
        assert_as_accurate_as_literal(layer, x.relu(), autocast=getattr(torch, precision, None))


@needs_cuda
def test_half_precision_weights():
    layer, x = make(SEAFEC, (8, 64, 20, 20), 64)
    assert_as_accurate_as_literal(layer.half(), x.half())
