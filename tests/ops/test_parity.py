import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seafec
from seafec.ops.cpu import patches
from tests.parity import assert_matches_literal, cases, error
from tests.twins import literal_twin, randomized

BACKENDS = ["reference", "numba"]


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=60)
@given(cases(), st.booleans(), st.booleans())
def test_random_shapes_match_the_literal_layer(backend, case, training, channels_last):
    assert_matches_literal(backend, *case, training=training, channels_last=channels_last)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"out_channels": 9}, (2, 5, 51, 29)),  # several tiles and bands
        ({"out_channels": 140, "norm": False}, (3, 150, 5, 6)),  # several slabs and panels
        ({"out_channels": 72, "groups": 3, "stride": 2}, (2, 120, 9, 8)),  # groups that straddle slabs
        ({"out_channels": 24, "groups": 24}, (2, 24, 9, 8)),
        ({"out_channels": 8, "pooling": "grid", "scales": (2, 9)}, (2, 8, 50, 5)),
        ({"out_channels": 8, "dilation": 12}, (40, 8, 2, 3)),  # many samples in one tile
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_shapes_that_cross_the_kernels_tiles(arguments, shape, training, threads, monkeypatch):
    monkeypatch.setattr(patches, "CHUNK", 1)  # so that small maps take several chunks too
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches_literal("numba", {"in_channels": shape[1], **arguments}, shape, training=training)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (300, 0), (1, 30)])
def test_extreme_inputs_lose_no_more_than_the_literal_layer_does(backend, scale, offset):
    layer, x = randomized(seafec.SEAFEC(8, 8, padding=0)), scale * torch.randn(4, 8, 30, 30) + offset
    exact, literal = literal_twin(layer).double()(x.double()), literal_twin(layer)(x)
    with seafec.backend(backend):
        assert error(layer(x), exact) < max(3 * error(literal, exact), 1e-6)
