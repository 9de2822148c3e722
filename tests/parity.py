"""Compare a layer, on any backend and device, with the literal layer in float64."""

import copy

import torch
from hypothesis import strategies as st
from torch import nn

import seafec
from tests.twins import literal_tensors, literal_twin, randomized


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


def error(actual, expected, floor=0.0):
    """The relative error in norm. `floor` stands in for the norm of a value that is zero but for rounding."""
    assert actual.shape == expected.shape
    return ((actual.double().cpu() - expected).norm() / max(expected.norm(), floor, 1e-30)).item()


@torch.no_grad()
def off_the_kinks(twin, shape):
    """A random input that puts no activation within rounding of zero, where either slope would be right."""
    probe, distances = copy.deepcopy(twin), []
    for module in probe.modules():
        if isinstance(module, nn.PReLU | nn.ReLU):
            module.register_forward_pre_hook(lambda _, z: distances.append(z[0][z[0] != 0].abs().flatten()))
    for _ in range(20):
        distances.clear()
        probe(x := torch.randn(shape).double())
        if (torch.cat(distances) > 1e-6).all():
            break
    return x


def assert_matches_literal(
    backend, arguments, shape, *, training, channels_last=False, device="cpu", output=1e-5, gradient=2e-4
):
    """Outputs with and without autograd, every gradient and the running statistics."""
    torch.manual_seed(0)
    layer = randomized(seafec.SEAFEC(**arguments)).train(training)
    twin = literal_twin(layer).double()
    layer.to(device)
    x64 = off_the_kinks(twin, shape).requires_grad_()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = x64.detach().to(device, torch.float32, memory_format=layout).requires_grad_()
    expected = twin(x64)
    upstream = torch.randn(expected.shape)
    expected.backward(upstream.double())
    with seafec.backend(backend):
        y = layer(x)
        y.backward(upstream.to(device))
    assert error(y, expected) < output
    assert error(x.grad, x64.grad) < gradient

    grads = literal_tensors(layer, {name: p.grad for name, p in layer.named_parameters()}, offsets=False)
    largest = max(p.grad.norm() for p in twin.parameters())
    for name, parameter in twin.named_parameters():
        assert error(grads[name], parameter.grad, floor=1e-2 * largest) < gradient, name
    state = literal_tensors(layer)
    for name, buffer in twin.named_buffers():
        assert error(state[name], buffer.double()) < output, name

    with torch.no_grad(), seafec.backend(backend):
        assert error(layer(x), twin(x64)) < output
