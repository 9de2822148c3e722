"""The fused CPU path against the literal layers in float64, and where it must stand aside."""

import copy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import seafec
from seafec import EEBA, MSCA, MSEANet
from seafec.ops import msea_net
from seafec.ops.msea import STEPS, depthwise, norm_act, pointwise
from tests import literal
from tests.parity import error

shapes = st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 75), st.integers(1, 40))


def assert_op_matches(op, *arguments):
    tensors = [value.requires_grad_() for value in arguments if torch.is_tensor(value)]
    (expected,) = op.reference(*(value.double() if torch.is_tensor(value) else value for value in arguments))
    actual, upstream = op(*arguments)[0], torch.randn(expected.shape)
    assert error(actual, expected) < 1e-5
    pairs = zip(
        torch.autograd.grad(actual, tensors, upstream), torch.autograd.grad(expected, tensors, upstream), strict=True
    )
    for ours, exact in pairs:
        assert error(ours, exact.double(), floor=1e-1 * upstream.norm()) < 2e-5


@given(shape=shapes, size=st.sampled_from([5, 7]), dilation=st.integers(1, 4))
@example(shape=(2, 101, 131, 33), size=7, dilation=3)
def test_depthwise(shape, size, dilation):
    torch.manual_seed(0)
    channels = shape[3]
    assert_op_matches(
        depthwise, torch.randn(shape), torch.randn(channels, 1, size, size), torch.randn(channels), dilation
    )


@given(shape=shapes, slope=st.sampled_from([0.0, 0.01, 0.5]))
def test_norm_act(shape, slope):
    torch.manual_seed(0)
    assert_op_matches(norm_act, torch.randn(shape), *torch.randn(2, shape[3]), 1e-5, slope)


@given(shape=shapes, outputs=st.integers(1, 150), then=st.sampled_from(list(STEPS)), biased=st.booleans())
def test_pointwise(shape, outputs, then, biased):
    torch.manual_seed(0)
    # Small whole numbers make every sum exact, so none falls on the wrong side of the ReLU's kink.
    x, weight, bias = (torch.randint(-3, 4, size).float() for size in (shape, (outputs, shape[3]), (outputs,)))
    other = torch.randn(*shape[:3], outputs) if then in ("times", "plus") else None
    assert_op_matches(pointwise, x, weight, bias if biased else None, then, other)


def test_pointwise_passes_opcheck_and_keeps_nan():
    x, weight, bias, other = (
        torch.randn(size, requires_grad=True) for size in ((1, 3, 5, 9), (33, 9), (33,), (1, 3, 5, 33))
    )
    torch.library.opcheck(pointwise.forward, (x, weight, bias, "plus", other))
    x.data[0, 1, 2, 3] = float("nan")
    assert pointwise(x, weight, bias, "relu", None)[0].isnan().sum() == 33


def test_norm_keeps_the_variance_of_a_large_nearly_flat_map():
    x, weight, bias = 100 + torch.randn(1, 750, 750, 2), torch.ones(2), torch.zeros(2)
    x[0, 0, 0] = 0
    (expected,) = norm_act.reference(x.double(), weight, bias, 1e-5, 1.0)
    assert error(norm_act(x, weight, bias, 1e-5, 1.0)[0], expected) < 2e-5
    assert not norm_act(torch.full_like(x, 100.1), weight, bias, 1e-5, 1.0)[0].any()


@pytest.mark.parametrize(
    ("op", "weight", "options"),
    [(depthwise, (9, 1, 5, 5), [2]), (norm_act, (9,), [1e-5, 0.01])],
    ids=["depthwise", "norm"],
)
def test_opcheck(op, weight, options):
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 6, 9), weight, (9,))]
    torch.library.opcheck(op.forward, (*tensors, *options))


def worst_gradient_error(ours, twin, x):
    """It also asserts that the outputs match, with and without autograd."""
    for norm in ours.modules():
        if isinstance(norm, nn.InstanceNorm2d):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias, 0, 0.2)
    twin.double().load_state_dict(ours.state_dict())
    x64 = x.double().requires_grad_()
    expected = twin(x64)
    upstream = torch.randn(expected.shape)
    exact = torch.autograd.grad(expected, [x64, *twin.parameters()], upstream.double())
    with seafec.backend("numba"):
        with torch.no_grad():
            before = x.clone()
            assert error(ours(x), expected) < 1e-5
            assert torch.equal(x, before)
        actual = ours(x.requires_grad_())
        grads = torch.autograd.grad(actual, [x, *ours.parameters()], upstream)
    assert error(actual, expected) < 1e-5
    floor = 1e-2 * max(grad.norm() for grad in exact)
    return torch.tensor([error(grad, wanted, floor) for grad, wanted in zip(grads, exact, strict=True)]).max()


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 19), st.integers(3, 23), st.integers(3, 23)),
    quarter=st.integers(1, 9),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_blocks(shape, quarter, layout):
    torch.manual_seed(0)
    x, channels = torch.randn(shape).contiguous(memory_format=layout), shape[1]
    assert worst_gradient_error(MSCA(channels, 4 * quarter), literal.MSCA(channels, 4 * quarter), x.clone()) < 2e-4
    assert worst_gradient_error(EEBA(channels), literal.EEBA(channels), x) < 2e-4


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("width", "shape"), [(32, (2, 5, 37, 131)), (48, (3, 5, 11, 1)), (208, (1, 5, 19, 23))])
@torch.no_grad()
def test_whole_block_program(width, shape, threads, monkeypatch):
    ours, twin, x, before = MSCA(5, width), literal.MSCA(5, width), torch.randn(shape), torch.get_num_threads()
    for parameter in ours.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    twin.double().load_state_dict(ours.state_dict())
    monkeypatch.delattr(msea_net, "_spa")  # so that the steps cannot run one by one
    torch.set_num_threads(threads)
    try:
        for layout in torch.contiguous_format, torch.channels_last:
            assert error(ours.to(memory_format=layout)(x), twin(x.double())) < 1e-5
    finally:
        torch.set_num_threads(before)


def test_net_with_a_batch_run_in_parts(monkeypatch):
    monkeypatch.setattr(msea_net, "PIXELS_PER_THREAD", 1)
    nets = MSEANet(3, 2), literal.MSEANet(3, 2)
    # About one draw in three leaves a value within rounding of a kink, where any float32 net takes the other slope.
    assert any(worst_gradient_error(*nets, torch.randn(2, 2, 64, 32)) < 2e-4 for _ in range(8))


def test_several_threads_agree_with_one():
    block, x = MSCA(5, 72), torch.randn(2, 5, 37, 70, requires_grad=True)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            y = block.spa(block.first(x).repeat(1, 2, 1, 1))
            results.append([y, *torch.autograd.grad(y, x, y)])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


@pytest.fixture(scope="module")
def stock():
    torch.manual_seed(0)
    return MSEANet(2)


def rewrite_dilations(net):
    for conv in net.decoder[3].modules():
        if isinstance(conv, nn.Conv2d) and conv.kernel_size != (1, 1):
            conv.dilation, conv.padding = (2, 1), (conv.kernel_size[0] - 1, conv.kernel_size[0] // 2)


EDITS = {
    "batch norm": lambda net: net.encoder[0].first.__setitem__(1, nn.BatchNorm2d(16)),
    "activation": lambda net: net.decoder[4].first.__setitem__(2, nn.ReLU()),
    "attention": lambda net: net.encoder[1].spa.attend.append(nn.Sigmoid()),
    "no attention": lambda net: setattr(net.decoder[2], "spa", nn.Sequential()),
    "wider conv": lambda net: net.decoder[4].first.__setitem__(0, nn.Conv2d(64, 16, 3, padding=1)),
    "upsampling": lambda net: net.upsample.__setitem__(4, nn.ConvTranspose2d(64, 32, 4, 2, 1)),
    "no bias": lambda net: setattr(net.encoder[1].spa.project, "bias", None),
    "narrower gate": lambda net: [
        net.encoder[0].se.__setitem__(i, nn.Conv2d(*c, 1)) for i, c in [(1, (32, 2)), (3, (2, 32))]
    ],
    "slope": lambda net: setattr(net.encoder[0].second[2], "negative_slope", 0.3),
    "dilations": rewrite_dilations,
    "hook": lambda net: net.upsample[4].register_forward_hook(lambda module, inputs, y: -y),
    "patched": lambda net: seafec.patch(net, targets=["encoder.0.second.0"]),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_an_edited_net_computes_what_its_modules_do(stock, edit, monkeypatch):
    monkeypatch.setattr(msea_net, "PIXELS_PER_THREAD", 1)
    net, x = copy.deepcopy(stock), torch.randn(2, 3, 64, 32)
    EDITS[edit](net)
    with seafec.backend("reference"):
        expected = net(x)
    assert error(net(x), expected.double()) < 2e-5


@pytest.mark.parametrize("training", [True, False])
def test_net_under_autocast(stock, training):
    x = torch.randn(1, 3, 64, 64)
    with torch.set_grad_enabled(training), torch.autocast("cpu"):
        y = stock(x)
    assert y.dtype == torch.bfloat16 and error(y, stock(x).double()) < 5e-2
    if training:
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(y.sum(), list(stock.parameters())))


@torch.no_grad()
def test_net_compiles_whole(stock):
    x = torch.randn(2, 3, 40, 33)
    assert error(torch.compile(stock, fullgraph=True, backend="eager")(x), stock(x).double()) < 2e-5


def test_wrong_channels_get_the_conv_s_message():
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 5"):
        MSCA(3, 8)(torch.randn(1, 5, 4, 4))
