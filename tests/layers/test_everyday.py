"""What people do with any module, done with each of ours."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import seafec
from seafec import EEBA, MEFE, MSCA, SCARF, SEAFEC
from tests.parity import error
from tests.twins import randomized

CHANNELS = 8
LAYERS = {
    "scarf": lambda: SCARF(CHANNELS, 6, stride=2),
    "mefe": lambda: MEFE(CHANNELS, 6),
    "seafec": lambda: SEAFEC(CHANNELS, 6, bias=True),
    "seafec-kept": lambda: SEAFEC(CHANNELS, 6, stride=2, padding=0, pooling="grid", norm=False),
    "msca": lambda: MSCA(CHANNELS, 8),
    "eeba": lambda: EEBA(CHANNELS),
}


@pytest.fixture(params=LAYERS)
def build(request):
    return LAYERS[request.param]


@pytest.fixture
def layer(build):
    return randomized(build())


@pytest.fixture(params=["auto", "reference"])
def backend(request):
    with seafec.backend(request.param):
        yield


@pytest.fixture
def x():
    return torch.randn(4, CHANNELS, 13, 10, requires_grad=True)


def outputs_and_gradients(layer, x, call=None):
    y = (layer if call is None else call)(x)
    upstream = torch.linspace(-1, 2, y.numel()).view(y.shape).sin()
    grads = torch.autograd.grad(y, [x, *layer.parameters()], upstream.to(y.dtype))
    return y, torch.cat([grad.flatten() for grad in grads])


def assert_same(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs.double()) < tolerance


@pytest.mark.parametrize("size", [(3, 3), (3, 4), (7, 5)])
def test_trains_on_one_tiny_map(layer, backend, size):
    y, grads = outputs_and_gradients(layer, torch.randn(1, CHANNELS, *size, requires_grad=True))
    assert y.isfinite().all() and grads.isfinite().all()


def test_channels_last(layer, backend, x):
    expected = outputs_and_gradients(layer, x)
    layer.to(memory_format=torch.channels_last)
    actual = outputs_and_gradients(layer, x.to(memory_format=torch.channels_last))
    assert actual[0].is_contiguous(memory_format=torch.channels_last)
    assert_same(actual, expected)


def test_strided_input(layer, backend):
    x = torch.randn(2, 2 * CHANNELS, 12, 20, requires_grad=True)[:, CHANNELS:, :, ::2]
    assert_same(outputs_and_gradients(layer, x), outputs_and_gradients(layer, x.contiguous()))


@pytest.mark.parametrize("training", [True, False])
def test_autocast(layer, backend, x, training):
    expected = layer.train(training)(x)
    with torch.autocast("cpu"):
        y, grads = outputs_and_gradients(layer, x)
        with torch.no_grad():
            inferred = layer(x)
    assert grads.isfinite().all()
    assert_same([y, inferred], [expected, expected], 3e-2)
    if hasattr(layer, "out_channels"):
        assert y.dtype == inferred.dtype == torch.bfloat16


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 3e-2), (torch.float64, 1e-5)])
def test_other_precisions(layer, backend, x, dtype, tolerance):
    cast = copy.deepcopy(layer).to(dtype)
    y, grads = outputs_and_gradients(cast, x.to(dtype))
    assert y.dtype == dtype and grads.isfinite().all()
    assert_same([y], [layer(x)], tolerance)
    with torch.no_grad():
        assert_same([cast.eval()(x.to(dtype))], [layer.eval()(x)], tolerance)


def test_frozen_norms(layer, backend, x):
    expected = outputs_and_gradients(copy.deepcopy(layer).eval(), x)
    for norm in layer.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.eval()
    before = copy.deepcopy(layer.state_dict())
    assert_same(outputs_and_gradients(layer, x), expected)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_frozen_weights_pass_gradients_on(layer, backend, x):
    (expected,) = torch.autograd.grad(layer(x).square().sum(), x)
    assert_same(torch.autograd.grad(layer.requires_grad_(False)(x).square().sum(), x), [expected])


def through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), through_torch_save])
def test_copies_are_equal_and_independent(layer, x, clone):
    expected = layer.eval()(x)
    twin = clone(layer)
    for parameter in layer.parameters():
        parameter.data.zero_()
    assert torch.equal(twin(x), expected)


def test_meta_device(build, layer, x):
    with torch.device("meta"):
        blank = build()
    assert blank(x.to("meta")).shape == layer(x).shape
    blank.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert torch.equal(blank.eval()(x), layer.eval()(x))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(layer, backend, x, reentrant):
    expected = torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])
    checkpoint(layer, x, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close([x.grad, *(p.grad for p in layer.parameters())], list(expected))


def test_compiles_whole(layer, x):
    torch.compiler.reset()
    eager = copy.deepcopy(layer)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same(outputs_and_gradients(layer, x, compiled), outputs_and_gradients(eager, x))
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())
    layer.eval(), eager.eval()
    with torch.no_grad():
        assert_same([compiled(x)], [eager(x)])


def test_fx(layer, x):
    traced = torch.fx.symbolic_trace(copy.deepcopy(layer))
    for batch in (x, x[:1, :, :4, :5]):
        assert_same([traced(batch)], [layer(batch)], 1e-4)


def test_hooks_on_children_fire_once(layer, x):
    expected, seen = layer(x), []
    convs = [child for child in layer.modules() if isinstance(child, nn.Conv2d)]
    for conv in convs:
        conv.register_forward_hook(lambda module, *_: seen.append(module))
    y = layer(x)
    y.sum().backward()
    assert sorted(map(id, seen)) == sorted(map(id, convs))
    assert_same([y], [expected])


@pytest.mark.parametrize("training", [True, False])
def test_gradients_of_gradients(layer, backend, x, training):
    def penalty_gradients(layer, x):
        (grad,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
        grads = torch.autograd.grad(grad.square().sum(), [x, *layer.parameters()], materialize_grads=True)
        return [torch.cat([grad.flatten() for grad in grads])]

    exact = copy.deepcopy(layer.train(training)).double()
    assert_same(penalty_gradients(layer, x), penalty_gradients(exact, x.double()), 2e-4)


def test_torch_func(layer, x):
    layer.eval()
    per_sample = torch.func.vmap(torch.func.grad(lambda image: layer(image[None]).square().sum()))(x)
    assert_same([per_sample], torch.autograd.grad(layer(x).square().sum(), x))


def test_functional_call_differentiates_the_given_weights(build, layer, backend, x):
    other = build()
    actual = outputs_and_gradients(
        layer, x, lambda x: torch.func.functional_call(other, dict(layer.named_parameters()), x)
    )
    assert_same(actual, outputs_and_gradients(layer, x))


def test_sync_batchnorm_conversion(layer, backend, x):
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(layer))
    assert not any(isinstance(child, nn.BatchNorm2d) for child in converted.modules())
    assert_same(outputs_and_gradients(converted, x), outputs_and_gradients(layer, x))


@pytest.mark.parametrize("training", [True, False])
def test_nan_in_gives_nan_out(layer, backend, x, training):
    x.data[1, 3, 4, 4] = float("nan")
    with torch.set_grad_enabled(training):
        y = layer.train(training)(x)
    assert y[1].isnan().any()
    assert training or y[0].isfinite().all()


def test_weights_changed_behind_its_back_take_effect(build, layer, backend, x):
    other = randomized(build()).eval()
    with torch.inference_mode():
        layer.eval()(x)
    for ours, theirs in zip(layer.state_dict().values(), other.state_dict().values(), strict=True):
        ours.data.copy_(theirs)
    with torch.inference_mode():
        assert torch.equal(layer(x), other(x))


def test_output_can_be_changed_in_place(layer, backend, x):
    in_place = outputs_and_gradients(layer, x, lambda x: layer(x).relu_())
    assert_same(in_place, outputs_and_gradients(layer, x, lambda x: layer(x).relu()))
