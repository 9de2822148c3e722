"""Compare a layer, on any backend and device, with the literal layer in float64."""

import copy

import torch
from hypothesis import strategies as st

import seafec
from seafec.check.parity import error, mismatches, off_the_kinks, randomized, step
from tests.twins import literal_tensors, literal_twin

__all__ = ["assert_layer_matches_literal", "assert_matches_literal", "cases", "error"]


@st.composite
def cases(draw, kernel_sizes=(1, 3, 3, 3, 5), max_channels=20, max_side=23):
    """Arguments for SEAFEC, and an input shape that gives its norms enough values to be well conditioned."""
    size, dilation = draw(st.sampled_from(kernel_sizes)), draw(st.integers(1, 3))
    groups, stride = draw(st.sampled_from([1, 1, 1, 2, 3])), draw(st.integers(1, 3))
    same = dilation * (size // 2)
    padding = draw(st.sampled_from([same, same, 0, same + 1]))
    arguments = {
        "in_channels": groups * draw(st.integers(2, max(max_channels // groups, 2))),
        "out_channels": groups * draw(st.integers(1, 7)),
        "kernel_size": size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "bias": draw(st.booleans()),
        "scales": draw(st.sampled_from([(3, 5, 7), (3, 7, 11), (1, 2), (4,)])),
        "pooling": draw(st.sampled_from(["window", "window", "grid"])),
        "alpha": draw(st.sampled_from([0.4, 0.6])),
        "norm": draw(st.booleans()),
    }
    crop = 2 * max(same - padding, 0)
    sides = [crop + draw(st.integers(2, max_side)) for _ in range(2)]
    return arguments, (draw(st.integers(4, 5)), arguments["in_channels"], *sides)


def under_literal_names(layer, results):
    """What `step` returned for our layer, as it would for the literal twin."""
    grads = {name: results[f"{name}.grad"] for name, _ in layer.named_parameters()}
    grads = {f"{name}.grad": grad for name, grad in literal_tensors(layer, grads, offsets=False).items()}
    return results | grads | {name: value.clone() for name, value in literal_tensors(layer).items()}


def assert_layer_matches_literal(backend, layer, shape, *, channels_last=False, autocast=None, coarse=False):
    """Outputs with and without autograd, every gradient and the running statistics.

    Where rounding is `coarse`, the literal layer's own errors in that precision set the scale.
    """
    twin, weight = literal_twin(layer), next(layer.parameters())
    exact = copy.deepcopy(twin).double()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = off_the_kinks(exact, shape).to(weight.dtype, memory_format=layout)
    expected, peer = step(exact, x.double()), step(twin, x, autocast) if coarse else None
    with seafec.backend(backend):
        actual = under_literal_names(layer, step(layer, x, autocast))
        if not coarse:
            with torch.no_grad():
                actual["inference"], expected["inference"] = layer(x), exact(x.double())
    assert actual["y"].dtype == (autocast or x.dtype)
    assert mismatches(actual, expected, peer) == {}


def assert_matches_literal(backend, arguments, shape, *, training, channels_last=False, device="cpu"):
    torch.manual_seed(0)
    layer = randomized(seafec.SEAFEC(**arguments)).train(training).to(device)
    assert_layer_matches_literal(backend, layer, shape, channels_last=channels_last)
