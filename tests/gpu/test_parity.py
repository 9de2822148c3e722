"""The Triton backend against the literal layers."""

import copy
import random

import pytest
import torch

import seafec
from seafec import MEFE, SCARF, SEAFEC
from seafec.check import trial
from seafec.ops.gpu import entry, scarf
from tests.gpu.watch import DEVICE, needs_cuda, watched
from tests.parity import assert_layer_matches_literal, error
from tests.twins import literal_twin, randomized


def make(kind, channels, outputs, **arguments):
    return randomized(kind(channels, outputs, **arguments)).to(DEVICE)


def assert_matches(layer, shape, **options):
    with watched():
        assert_layer_matches_literal("triton", layer, shape, **options)


def test_the_papers_layer():
    assert_matches(make(SEAFEC, 7, 5, bias=True), (3, 7, 8, 4))


@pytest.mark.parametrize("seed", range(40 if DEVICE == "cuda" else 4))
def test_random_shapes(seed):
    draw, longest = random.Random(seed), 23 if DEVICE == "cuda" else 7
    groups, dilation, size = draw.choice([1, 1, 2, 3]), draw.randint(1, 3), draw.choice([1, 3, 3, 3])
    same = dilation * (size // 2)
    padding, channels = draw.choice([same, same, 0, same + 1]), groups * draw.randint(2, 20)
    shape = draw.randint(4, 5), channels, *(2 * max(same - padding, 0) + draw.randint(2, longest) for _ in range(2))
    geometry = {"kernel_size": size, "stride": draw.randint(1, 3), "padding": padding, "dilation": dilation}
    mefe = {"scales": draw.choice([(2, 3), (1, 2), (4,)]), "pooling": draw.choice(["window", "grid"])}
    layer = make(SEAFEC, channels, groups * draw.randint(1, 9), groups=groups, norm=seed % 2 == 0, **geometry, **mefe)
    assert_matches(layer.train(draw.random() < 0.7), shape, channels_last=draw.random() < 0.5)


def test_slices_that_split_images_and_bands_that_overhang_them(monkeypatch):
    monkeypatch.setattr(scarf, "THREADS", 20)
    monkeypatch.setattr(scarf, "SLICE_BYTES", 3 * 3 * 2 * 6 * 9 * 4)  # three bands of three rows
    assert_matches(make(SCARF, 6, 4, groups=2), (2, 6, 5, 2), channels_last=True)


def test_more_images_and_channels_than_a_tile_holds():
    assert_matches(make(SEAFEC, 35, 4, kernel_size=1, scales=(1,), norm=False), (18, 35, 3, 2))


def test_mefe_alone_on_a_grid_finer_than_its_output():
    assert_matches(make(MEFE, 8, 8, stride=2, padding=2, scales=(2, 5), pooling="grid"), (3, 8, 2, 9))


def test_frozen_norms_and_one_value_per_channel():
    layer = make(SEAFEC, 6, 4, kernel_size=1, scales=(1, 4))
    for norm in (layer.scarf.norm, layer.mefe.context["window1"].spread_norm):
        norm.eval()
    assert_matches(layer, (1, 6, 4, 3))


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=needs_cuda)])
def test_autocast(dtype):
    """The interpreter truncates to bfloat16 where a GPU rounds."""
    assert_matches(make(SEAFEC, 8, 8, stride=2, scales=(2,)), (4, 8, 12, 6), autocast=dtype, coarse=True)


def test_a_card_without_bfloat16_computes_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    supported = entry._supported
    assert supported(torch.float16, torch.device("cuda")) == torch.float16
    monkeypatch.setattr(entry, "_supported", lambda dtype, _: supported(dtype, torch.device("cuda")))
    assert_matches(make(SEAFEC, 8, 8, kernel_size=1, scales=(2,)).bfloat16(), (4, 8, 6, 4), coarse=True)


def test_half_precision_weights():
    assert_matches(make(SEAFEC, 8, 8, kernel_size=1, scales=(2,)).half(), (4, 8, 6, 4), coarse=True)


def test_inference_keeps_a_nan_within_its_image():
    layer, x = make(SEAFEC, 8, 8, scales=(2,)), torch.randn(2, 8, 5, 2).to(DEVICE, memory_format=torch.channels_last)
    x[1, 3, 2, 1] = torch.nan
    with torch.inference_mode(), seafec.backend("triton"):
        y = layer.eval()(x)
        assert error(y[:1], literal_twin(layer).double()(x[:1].double())) < 1e-5
    assert y[1].isnan().any() and y.is_contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def test_batch_statistics_survive_a_large_mean():
    layer, x = make(SCARF, 3, 4, padding=0), torch.randn(4, 3, 6, 5, device=DEVICE) + 1000
    twin = literal_twin(layer).double()
    with seafec.backend("triton"):
        layer(x), twin(x.double())
    assert error(layer.norm.running_var, twin.norm.running_var) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("kind", [MEFE, SCARF])
def test_a_flat_batch_has_no_variance(kind):
    layer = make(kind, 4, 8, padding=0 if kind is SCARF else 1)
    x = torch.full((4, 4, 6, 6) if kind is SCARF else (4, 4, 21, 21), 7.0, device=DEVICE)
    exact = literal_twin(layer).double()(x.double())
    with seafec.backend("triton"):
        assert error(copy.deepcopy(layer)(x), exact) < max(3 * error(literal_twin(layer)(x), exact), 1e-5)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_large_shape_repeats_bit_for_bit(dtype):
    assert trial.compare(trial.LARGE._replace(dtype=dtype), "triton", torch.device("cuda", 0)) == ""
