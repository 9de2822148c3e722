import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seafec
from seafec.ops.cpu import entry, patches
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
        ({"out_channels": 8, "dilation": 3}, (1, 8, 61, 17)),  # threads scatter to stripes of one sample
        ({"out_channels": 8, "stride": 2}, (2, 8, 71, 40)),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_shapes_that_cross_the_kernels_tiles(arguments, shape, training, threads, monkeypatch):
    monkeypatch.setattr(patches, "CHUNK", 1)  # so that small maps take several chunks too
    monkeypatch.setattr(entry, "_plan_backward", entry._plan_backward.__wrapped__)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches_literal("numba", {"in_channels": shape[1], **arguments}, shape, training=training)
    finally:
        torch.set_num_threads(before)


VIEWS = {
    "channel slice": lambda x: torch.cat([x, x], 1)[:, 3:19],
    "channels-last slice": lambda x: torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[:, 3:19],
    "crop": lambda x: x.repeat(1, 1, 2, 2)[..., 1:10, 2:11],
    "transposed": lambda x: x.mT,
    "every other sample": lambda x: x.repeat(2, 1, 1, 1)[::2],
    "one sample repeated": lambda x: x[:1].expand_as(x),
    "one channel repeated": lambda x: x[:, :1].expand_as(x),
    "one pixel repeated": lambda x: x[..., :1, :1].expand_as(x),
    "one value": lambda x: x[0, 0, 0, 0].expand_as(x),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_gives_what_its_copy_does(view):
    layer, results = randomized(seafec.SEAFEC(16, 16)).eval(), []
    views = [view(torch.randn(3, 16, 9, 9)) for _ in range(2)]
    for x, upstream in views, [tensor.contiguous() for tensor in views]:
        y = layer(x.requires_grad_())
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream.detach())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (300, 0), (1, 30)])
def test_extreme_inputs_lose_no_more_than_the_literal_layer_does(backend, scale, offset):
    layer, x = randomized(seafec.SEAFEC(8, 8, padding=0)), scale * torch.randn(4, 8, 30, 30) + offset
    exact, literal = literal_twin(layer).double()(x.double()), literal_twin(layer)(x)
    with seafec.backend(backend):
        assert error(layer(x), exact) < max(3 * error(literal, exact), 1e-6)
