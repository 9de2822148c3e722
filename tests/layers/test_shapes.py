import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models import resnet18

import seafec
from seafec import MEFE, SCARF, SEAFEC

LAYERS = [SCARF, MEFE, SEAFEC]


def number_or_pair(numbers):
    return numbers.flatmap(lambda n: st.sampled_from([n, (n, n), [n, n]]))


@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=60)
@given(
    kernel_size=number_or_pair(st.sampled_from([1, 3, 5])),
    stride=number_or_pair(st.integers(1, 3)),
    padding=number_or_pair(st.integers(0, 5)) | st.sampled_from(["same", "valid"]),
    dilation=number_or_pair(st.integers(1, 3)),
    groups=st.sampled_from([1, 2, 4]),
    bias=st.booleans(),
    batch=st.sampled_from([(), (1,), (2,)]),
    size=st.tuples(st.integers(1, 17), st.integers(1, 17)),
    backend=st.sampled_from(["auto", "reference"]),
    training=st.booleans(),
)
def test_shape_and_attributes_are_those_of_conv2d(kind, batch, size, backend, training, **arguments):
    assume(arguments["padding"] != "same" or arguments["stride"] in (1, (1, 1), [1, 1]))
    conv, layer = nn.Conv2d(4, 8, **arguments), kind(4, 8, **arguments).train(training)
    x = torch.randn(*batch, 4, *size)
    for name in ("in_channels", "out_channels", "kernel_size", "stride", "dilation", "groups", "output_padding"):
        assert getattr(layer, name) == getattr(conv, name)
    with seafec.backend(backend), torch.set_grad_enabled(training):
        try:
            expected = conv(x)
        except RuntimeError:
            with pytest.raises(RuntimeError, match="too small"):
                layer(x)
        else:
            y = layer(x)
            assert y.shape == expected.shape and y.is_contiguous() and y.isfinite().all()


@pytest.mark.parametrize("kind", LAYERS)
def test_default_padding_keeps_the_size(kind):
    assert kind(4, 4, 5, dilation=2)(torch.randn(2, 4, 7, 6)).shape == (2, 4, 7, 6)


@pytest.mark.parametrize("kind", LAYERS)
def test_empty_batch(kind):
    assert kind(4, 6).eval()(torch.randn(0, 4, 7, 6)).shape == (0, 6, 7, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel_size": 2}, "odd"),
        ({"kernel_size": (3, 5)}, "equal pair"),
        ({"stride": (1, 2)}, "equal pair"),
        ({"stride": 0}, "stride"),
        ({"padding": -1}, "padding"),
        ({"padding": "reflect"}, "always zeros"),
        ({"padding": "same", "stride": 2}, "stride 1"),
        ({"groups": 3}, "must divide"),
        ({"scales": ()}, "scales"),
        ({"scales": 3}, "scales"),
        ({"scales": (3, 3)}, "different"),
        ({"scales": (0, 3)}, "scales"),
        ({"scales": (2.5,)}, "whole number"),
        ({"pooling": "max"}, "pooling"),
        ({"alpha": 1}, "between 0 and 1"),
        ({"alpha": float("nan")}, "between 0 and 1"),
    ],
)
def test_unsupported_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        SEAFEC(4, 4, **arguments)


@pytest.mark.parametrize("shape", [(2, 5, 8, 8), (8, 8), (1, 2, 4, 8, 8)])
def test_wrong_input_shape_is_named(shape):
    with pytest.raises(RuntimeError, match=r"expects \(N, 4, H, W\)"):
        SEAFEC(4, 4)(torch.randn(shape))


@pytest.mark.parametrize(("layer", "count"), [("scarf", 11_848_542), ("mefe", 8_108_091), ("seafec", 12_985_721)])
def test_resnet18_parameter_counts(layer, count):
    with torch.device("meta"):
        model = resnet18()
    assert seafec.patch(model, layer, weights="reset").parameters_after == count
