"""The Triton backend under what training code does to a layer."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import seafec
from seafec import MEFE, SCARF, SEAFEC
from seafec.check.parity import error, mismatches, randomized, step
from tests.gpu.watch import DEVICE, needs_cuda, watched
from tests.twins import literal_twin

SHAPE = (4, 64, 20, 17)


@pytest.fixture
def triton_backend():
    with seafec.backend("triton"):
        yield


def make(kind, shape, outputs, **arguments):
    return randomized(kind(shape[1], outputs, **arguments)).to(DEVICE), torch.randn(shape, device=DEVICE)


def small():
    """A whole SEAFEC on a GPU, and one that the interpreter runs in a second or two."""
    return make(SEAFEC, SHAPE, 64) if DEVICE == "cuda" else make(SEAFEC, (4, 3, 4, 3), 2, kernel_size=1, scales=(2,))


def test_compiles_whole(triton_backend):
    layer, x = small()
    eager = copy.deepcopy(layer)
    torch.compiler.reset()
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    assert mismatches(step(layer, x, call=compiled), step(eager, x)) == {}


def test_gradients_of_gradients():
    def penalty_gradient(layer, x):
        (grad,) = torch.autograd.grad(layer(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    layer, x = small()
    expected = penalty_gradient(literal_twin(layer).double(), x.double())
    with seafec.backend("triton"):
        assert error(penalty_gradient(layer, x), expected) < 2e-4


def _one_rank(rank, store, layer, x):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.backends.cudnn.allow_tf32 = False
    layer, x = copy.deepcopy(layer).to(DEVICE), x.to(DEVICE)
    alone, parallel = copy.deepcopy(layer), nn.parallel.DistributedDataParallel(layer)
    for _ in range(2):  # the second step orders its buckets by the first's gradients
        with seafec.backend("triton" if rank else "reference"):
            parallel(x.chunk(2)[rank]).square().mean().backward()
        with seafec.backend("reference"):
            (sum(alone(half).square().mean() for half in x.chunk(2)) / 2).backward()
    ours, expected = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (layer, alone))
    assert error(ours, expected) < 2e-4
    with seafec.backend("triton"), pytest.raises(seafec.BackendError, match="share statistics"):
        nn.SyncBatchNorm.convert_sync_batchnorm(alone)(x)
    dist.destroy_process_group()


def test_ranks_on_different_backends_stay_in_step(tmp_path):
    torch.multiprocessing.spawn(_one_rank, (tmp_path / "store", *(part.cpu() for part in small())), nprocs=2)


def test_an_in_place_activation_may_follow(triton_backend):
    layer, x = small()
    x = x.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(
        step(layer.eval(), x, call=lambda x: layer(x).relu_()), step(layer, x, call=lambda x: layer(x).relu())
    )


def test_a_kernel_that_does_not_compile_raises_what_auto_recovers_from(monkeypatch):
    from seafec.ops import dispatch
    from seafec.ops import layer as fused_op
    from seafec.ops.gpu import mefe_kernels

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(mefe_kernels.pool, "run", full_disk)
    with pytest.raises(dispatch.KernelError, match="pool: No space"):
        fused_op.run("triton", *small())


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=needs_cuda)])
@pytest.mark.parametrize("norm", [True, False])
def test_saves_few_bytes_for_the_backward_pass(backend, norm):
    layer, x = make(
        SEAFEC, (8, 64, 56, 56) if DEVICE == "cuda" else (2, 16, 24, 24), 64 if DEVICE == "cuda" else 16, norm=norm
    )
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with seafec.backend(backend), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x.requires_grad_())
    assert x.nbytes <= sum(saved.values()) <= 6 * x.nbytes


@needs_cuda
@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("pooling", ["window", "grid"])
def test_deterministic_mode_repeats_bit_for_bit(backend, pooling):
    layer, x = make(SEAFEC, (16, 60, 40, 37), 52, pooling=pooling)
    with seafec.backend(backend), watched():
        first, *others = (step(copy.deepcopy(layer), x, autocast=torch.bfloat16) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@needs_cuda
def test_cuda_graph_on_a_side_stream(triton_backend):
    layer, x = small()
    eager, graph, stream = copy.deepcopy(layer), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def run(layer, x):
        y = layer(x)
        return y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(layer, x), run(eager, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = run(layer, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, run(eager, x), rtol=0, atol=0)
    torch.testing.assert_close(layer.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_a_row_past_32_bit_offsets_is_refused(triton_backend):
    with pytest.raises(seafec.BackendError, match="a row of the input"):
        SCARF(8, 8).to(DEVICE)(torch.zeros(1, device=DEVICE).expand(1, 8, 1, 2**20))


def test_inputs_that_are_views(triton_backend):
    layer, x = small()
    shifted = torch.empty(x.numel() + 1, device=DEVICE)[1:].view(x.shape).copy_(x)
    strided = torch.cat([x, x], 1)[:, : x.shape[1]]
    expected = step(layer.eval(), x)
    for view in (shifted, strided):
        torch.testing.assert_close(step(layer, view), expected, rtol=0, atol=0)


@needs_cuda
def test_float32_follows_the_tf32_setting_of_matrix_products(triton_backend, monkeypatch):
    layer, x = make(SCARF, SHAPE, 64)
    with torch.no_grad():
        expected = literal_twin(layer.eval()).double()(x.double())
        assert error(layer(x), expected) < 1e-5
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        assert (1e-5 if torch.cuda.get_device_capability() >= (8, 0) else 0) < error(layer(x), expected) < 2e-3


@needs_cuda
@pytest.mark.parametrize("kind", [SCARF, MEFE])
def test_past_two_to_the_31_elements(kind, triton_backend):
    if torch.cuda.mem_get_info()[0] < 75 * 2**30:
        pytest.skip("needs 75 GiB of free GPU memory")
    layer, _ = make(kind, SHAPE, 64)
    x = torch.randn(530, 256, 256, 64, device=DEVICE, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    assert x.numel() > 2**31

    def last_image(x):
        with torch.autocast("cuda", torch.bfloat16):
            y = layer.eval()(x.requires_grad_())
        return y[-1].clone(), torch.autograd.grad(y, x, x.detach())[0][-1].clone()

    actual, expected = last_image(x), last_image(x.detach()[-2:].clone())
    del x
    torch.cuda.empty_cache()
    assert all(error(*pair) < 1e-3 for pair in zip(actual, expected, strict=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_its_input(triton_backend):
    layer, x = small()
    other = copy.deepcopy(layer).to("cuda:1")
    torch.testing.assert_close(step(other, x.to("cuda:1")), step(layer, x), check_device=False)
