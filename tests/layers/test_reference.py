"""The reference path: right in slices, on the ops that every device gets right, and lean."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import seafec
from benchmarks import counts
from benchmarks.suite.layers import inputs_saved
from seafec import EEBA, MEFE, MSCA, SCARF, SEAFEC, DiceFocalLoss, MSEANet
from seafec.ops import lean
from tests.parity import assert_matches_literal, cases, error
from tests.twins import randomized

MODULES = {
    "reset": lambda: SEAFEC(6, 6, bias=True),
    "kept": lambda: SEAFEC(6, 6, stride=2, norm=False, scales=(1, 2, 4)),
    "dilated grid": lambda: SEAFEC(6, 4, dilation=2, padding=1, groups=2, pooling="grid"),
    "one channel a scale": lambda: MEFE(6, 4, scales=(1, 2, 3, 4)),
    "blocks": lambda: nn.Sequential(MSCA(6, 8), EEBA(8)),
}


@pytest.fixture(autouse=True)
def reference():
    with seafec.backend("reference"):
        yield


@pytest.fixture(params=MODULES)
def module(request):
    return randomized(MODULES[request.param]())


def step(module, x, call=None):
    y = (module if call is None else call)(x)
    upstream = torch.linspace(-1, 2, y.numel()).sin().view(y.shape).to(y)
    grads = torch.autograd.grad(y, [x, *module.parameters()], upstream)
    return y, torch.cat([grad.flatten() for grad in grads])


@given(case=cases(), training=st.booleans(), channels_last=st.booleans())
def test_slices_of_the_batch_match_the_literal_layer(case, training, channels_last):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lean, "LARGE", 1)
        assert_matches_literal("reference", *case, training=training, channels_last=channels_last)


@settings(max_examples=40)
@given(case=cases(kernel_sizes=(3, 5)), training=st.booleans(), depthwise=st.booleans(), batch=st.integers(1, 2))
def test_slices_of_channels_match_the_whole(case, training, depthwise, batch):
    arguments = {name: value for name, value in case[0].items() if name not in ("scales", "pooling", "alpha")}
    if depthwise:
        arguments.update(groups=arguments["in_channels"], out_channels=2 * arguments["in_channels"])
    sliced = randomized(SCARF(**arguments)).double().train(training)
    whole, x = copy.deepcopy(sliced), torch.randn(batch, *case[1][1:]).double().requires_grad_()
    whole.act.register_forward_hook(lambda *_: None)  # so that it runs as written
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lean, "LARGE", 1)
        torch.testing.assert_close(step(sliced, x), step(whole, x))
    torch.testing.assert_close(sliced.state_dict(), whole.state_dict())


def test_recomputed_blocks_match(monkeypatch):
    block, x = MSCA(3, 8), torch.randn(2, 3, 9, 9, requires_grad=True)
    expected = step(block, x)
    monkeypatch.setattr(lean, "LARGE", 1)
    torch.testing.assert_close(step(block, x), expected, rtol=0, atol=0)
    assert inputs_saved(block, x) == 1


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.overloadpacket.__name__, args))
        return func(*args, **kwargs or {})


#: On CUDA these add up in no fixed order, or make the host wait.
UNSAFE = ("upsample_bilinear2d_backward", "_adaptive_avg_pool2d_backward", "replication_pad2d_backward", "index_put")
UNSAFE += ("index_add", "nll_loss2d_forward", "_local_scalar_dense", "nonzero")


@pytest.mark.parametrize("how", ["training", "frozen", "hooked"])
def test_no_op_that_a_device_gets_wrong(module, how):
    module.train(how != "frozen").to(memory_format=torch.channels_last)
    for part in module.modules() if how == "hooked" else ():
        part.register_forward_hook(lambda *_: None)
    x = torch.randn(2, 6, 20, 17).to(memory_format=torch.channels_last).requires_grad_()
    with Calls() as calls:
        module(x).square().sum().backward()
    assert not [name for name, _ in calls.seen if name.startswith(UNSAFE)]
    for _, pooled, _, _, padding, *_ in (args for name, args in calls.seen if name == "avg_pool2d_backward"):
        assert not any(padding) and pooled.is_contiguous()


def test_the_loss_leaves_its_check_to_the_device():
    logits, target = torch.empty(2, 3, 8, 8, device="meta", requires_grad=True), torch.empty(2, 8, 8, device="meta")
    with Calls() as calls:
        DiceFocalLoss()(logits, target.long()).backward()
    names = [name for name, _ in calls.seen]
    assert "_assert_async" in names and not [name for name in names if name.startswith(UNSAFE)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.usefixtures("torchscript")
def test_a_trace_holds_no_device_or_dtype(module, training):
    x = torch.rand(2, 6, 22, 19)
    traced = torch.jit.trace(copy.deepcopy(module.train(training)), x, check_trace=False)
    assert "Device = prim::Constant" not in str(traced.inlined_graph)
    assert error(traced.double()(x.double()), module.double()(x.double())) < 1e-6
    y = traced.half()(x.half())
    assert y.dtype == torch.float16 and error(y, module(x.double())) < 2e-2
    assert traced.to("meta")(x.to("meta", torch.float16)).shape == y.shape


def test_inductor_gives_the_eager_gradients_and_recomputes():
    torch.compiler.reset()
    layer = randomized(SEAFEC(6, 4, scales=(3,))).to(memory_format=torch.channels_last)
    eager, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True)
    x = torch.randn(2, 6, 20, 17).to(memory_format=torch.channels_last).requires_grad_()  # the last windows overhang
    for ours, expected in zip(step(layer, x, compiled), step(eager, x), strict=True):
        assert error(ours, expected.double()) < 2e-5
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())
    assert inputs_saved(compiled, x) < 12  # SCARF alone has over 40 without recomputation


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_training_counts_each_batch_once(backend):
    torch.compiler.reset()
    layer, x = randomized(SEAFEC(6, 4, scales=(3,))), torch.randn(2, 6, 9, 8, requires_grad=True)
    eager, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, backend=backend)
    for ours, expected in zip(step(layer, x, compiled), step(eager, x), strict=True):
        assert error(ours, expected.double()) < 2e-5
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())


@pytest.mark.parametrize("norm", [True, False])
def test_bytes_and_calls_of_a_training_step(norm):
    count = partial(counts.layer_step, SEAFEC, norm=norm)
    for autocast in False, True:
        assert count((8, 64, 56, 56), autocast=autocast)[1] <= 550
        assert max(count(shape, autocast=autocast)[2] for shape in [(2, 64, 512, 512), (16, 64, 128, 128)]) <= 15
    assert count((8, 64, 56, 56), deterministic=True) == count((8, 64, 56, 56))


def test_peaks_of_whole_models():
    for (build, shape, patch), limit in zip(counts.MODELS.values(), (1.3, 1.5), strict=True):
        assert counts.model_peak(build, shape, weights="keep", **patch) <= limit * counts.model_peak(build, shape)
    assert counts.model_peak(partial(MSEANet, 2), (64, 3, 256, 256)) <= 12


def train_synchronised(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    lean.LARGE = 1 if rank else lean.LARGE  # the ranks slice differently
    alone, x = randomized(SCARF(4, 6)).double(), torch.randn(5, 4, 9, 8).double().add(3).requires_grad_()
    shared = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    for split in 2, 0:  # the second time, one rank has no images
        part = slice(split, None) if rank else slice(split)
        y = alone(x)
        expected = torch.autograd.grad(y.sin().sum(), [x, *alone.parameters()])
        with Calls() as calls:
            ours = shared(x[part])
            grads = torch.autograd.grad(ours.sin().sum(), [x, *shared.parameters()])
        assert [name for name, _ in calls.seen].count("allreduce_") == 2
        for grad in grads:
            dist.all_reduce(grad)
        torch.testing.assert_close([ours, *grads], [y[part], *expected])
        torch.testing.assert_close(shared.state_dict(), alone.state_dict())

    # MEFE's own SyncBatchNorms need a GPU, so only see that it would not run them twice.
    mefe, runs = nn.SyncBatchNorm.convert_sync_batchnorm(MEFE(4, 4)).double(), []
    nn.SyncBatchNorm.forward = lambda self, x: runs.append(self) or x
    mefe(x).sum().backward()
    assert len(runs) == 7 and inputs_saved(mefe, x) > 2
    dist.destroy_process_group()


def test_sync_batchnorm_exchanges_once_in_each_pass(tmp_path):
    mp.spawn(train_synchronised, (tmp_path / "rendezvous",), nprocs=2)
