"""Measure a layer's errors against the literal layer in float64."""

import copy
from contextlib import contextmanager

import pytest
import torch

import seafec
from tests.twins import literal_tensors, literal_twin, randomized

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@contextmanager
def deterministic():
    """This mode also fills new tensors with NaN, which shows any read of memory that no kernel wrote."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def make(kind, shape, outputs, *, channels_last=False, **arguments):
    """A layer with random weights, and an input for it."""
    layer = randomized(kind(shape[1], outputs, **arguments)).to(DEVICE)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return layer, torch.randn(shape).to(DEVICE, memory_format=layout)


def error(actual, expected, floor=1e-30):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / max(expected.double().norm(), floor)).item()


def step(layer, x, *, autocast=None, call=None):
    """The output, every gradient and every buffer after one forward and backward pass, under the literal names."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = (layer if call is None else call)(x)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    parameters = dict(layer.named_parameters())
    x_grad, *grads = torch.autograd.grad(y, [x, *parameters.values()], upstream)
    grads, state = dict(zip(parameters, grads, strict=True)), layer.state_dict()
    if isinstance(layer, seafec.SEAFEC | seafec.SCARF | seafec.MEFE):
        grads, state = literal_tensors(layer, grads, offsets=False), literal_tensors(layer)
    buffers = {name: value.clone() for name, value in state.items() if name not in grads}
    return {"y": y.detach(), "x.grad": x_grad, **{f"{name}.grad": grad for name, grad in grads.items()}, **buffers}


def errors(actual, expected):
    """Relative errors. A gradient that is zero but for rounding is measured against the largest one."""
    largest = max(value.norm() for name, value in expected.items() if name.endswith(".grad") and name != "x.grad")
    return {
        name: error(actual[name], value, 1e-2 * largest if name.endswith(".grad") else 1e-30)
        for name, value in expected.items()
    }


def assert_close(actual, expected, allowance=None):
    """Float32's tolerances, or each tensor's `allowance` where that is more."""
    found = errors(actual, expected)
    limits = {name: max(2e-4 if name.endswith(".grad") else 1e-5, (allowance or {}).get(name, 0)) for name in found}
    assert {name: (value, limits[name]) for name, value in found.items() if not value <= limits[name]} == {}


def twin_of(layer):
    """The literal layer, with each norm in the mode of its counterpart."""
    twin = literal_twin(layer)
    flags = {
        name: torch.full_like(value, layer.get_submodule(name.rpartition(".")[0]).training)
        for name, value in layer.state_dict().items()
    }
    for name, flag in literal_tensors(layer, flags).items():
        if name.endswith("num_batches_tracked"):
            twin.get_submodule(name.rpartition(".")[0]).train(bool(flag))
    return twin


def assert_matches_literal(layer, x):
    expected = step(twin_of(layer).double(), x.double())
    with seafec.backend("triton"), deterministic():
        actual = step(layer, x)
    assert_close(actual, expected)


def assert_as_accurate_as_literal(layer, x, autocast=None):
    """Where rounding is coarse or ReLUs flip, the literal layer's own errors in that precision set the scale.

    One small tensor's error is a matter of luck, so the weights' gradients are held to the worst of the literal's.
    """
    twin = twin_of(layer)
    expected = step(copy.deepcopy(twin).double(), x.double())
    theirs = errors(step(twin, x, autocast=autocast), expected)
    weights = [name for name in theirs if name.endswith(".grad") and name != "x.grad"]
    buffers = [name for name in theirs if name != "y" and not name.endswith(".grad")]
    for names in (weights, buffers):
        theirs |= dict.fromkeys(names, max((theirs[name] for name in names), default=0))
    with seafec.backend("triton"):
        ours = step(layer, x, autocast=autocast)
    assert ours["y"].dtype == (autocast or x.dtype)
    assert_close(ours, expected, {name: 3 * value for name, value in theirs.items()})
