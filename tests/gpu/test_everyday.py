"""The Triton backend under what training code does to a layer."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import seafec
from seafec import MEFE, SCARF, SEAFEC
from tests.gpu.compare import DEVICE, assert_close, deterministic, error, make, needs_cuda, step, twin_of

SHAPE = (4, 64, 20, 17)


@pytest.fixture
def triton_backend():
    with seafec.backend("triton"):
        yield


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
    assert_close(step(layer, x, call=compiled), step(eager, x))


def test_gradients_of_gradients():
    def penalty_gradient(layer, x):
        (grad,) = torch.autograd.grad(layer(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    layer, x = small()
    expected = penalty_gradient(twin_of(layer).double(), x.double())
    with seafec.backend("triton"):
        assert error(penalty_gradient(layer, x), expected) < 2e-4


def _one_rank(rank, store, layer, x, upstream, results):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.backends.cudnn.allow_tf32 = False
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(layer)).to(DEVICE)
    part = slice(0, 1) if rank == 0 else slice(1, None)
    x = x[part].to(DEVICE).clone().requires_grad_()
    with seafec.backend("triton"):
        y = layer(x)
        y.backward(upstream[part].to(DEVICE))
    grads = torch.cat([parameter.grad.flatten() for parameter in layer.parameters()])
    buffers = torch.cat([buffer.flatten() for buffer in layer.buffers()])
    torch.save([y.detach(), x.grad, grads, buffers], results / f"{rank}.pt")


def test_sync_batchnorm_over_uneven_ranks_equals_one_batch(tmp_path):
    layer, x = (part.cpu() for part in (small() if DEVICE == "cuda" else make(SEAFEC, (4, 3, 4, 3), 2, scales=(2,))))
    exact, x64 = copy.deepcopy(layer).double(), x.double().requires_grad_()
    y = exact(x64)
    upstream = torch.randn(y.shape)
    y.backward(upstream.double())
    torch.multiprocessing.spawn(_one_rank, (tmp_path / "store", layer, x, upstream, tmp_path), nprocs=2)
    ys, x_grads, grads, buffers = zip(*(torch.load(tmp_path / f"{rank}.pt", "cpu") for rank in range(2)), strict=True)
    assert error(torch.cat(ys), y) < 1e-5
    assert error(torch.cat(x_grads), x64.grad) < 2e-4
    assert error(sum(grads), torch.cat([parameter.grad.flatten() for parameter in exact.parameters()])) < 2e-4
    assert all(error(own, torch.cat([buffer.flatten() for buffer in exact.buffers()])) < 1e-5 for own in buffers)


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=needs_cuda)])
@pytest.mark.parametrize("norm", [True, False])
def test_keeps_few_bytes_for_the_backward_pass(backend, norm):
    layer, x = make(
        SEAFEC, (8, 64, 56, 56) if DEVICE == "cuda" else (2, 16, 24, 24), 64 if DEVICE == "cuda" else 16, norm=norm
    )
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with seafec.backend(backend), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x.requires_grad_())
    assert x.nbytes <= sum(kept.values()) <= 6 * x.nbytes


@needs_cuda
@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("pooling", ["window", "grid"])
def test_deterministic_mode_repeats_bit_for_bit(backend, pooling, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    layer, x = make(SEAFEC, (16, 60, 40, 37), 52, pooling=pooling)
    with seafec.backend(backend), deterministic():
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


@needs_cuda
def test_new_image_sizes_compile_nothing(triton_backend, monkeypatch):
    import triton

    layer, x = small()
    step(layer, x)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for shape in [(2, 64, 16, 16), (16, 64, 33, 64), (3, 64, 1, 130), (32, 64, 96, 80)]:
        step(layer, torch.randn(shape, device=DEVICE))
    assert compiled == []


@needs_cuda
def test_inputs_that_are_views(triton_backend):
    layer, x = small()
    shifted = torch.empty(x.numel() + 1, device=DEVICE)[1:].view(x.shape).copy_(x)
    strided = torch.cat([x, x], 1)[:, : x.shape[1]]
    expected = step(layer.eval(), x)
    for view in (shifted, strided):
        torch.testing.assert_close(step(layer, view), expected, rtol=0, atol=0)


@needs_cuda
def test_float32_follows_the_tf32_setting_of_convolutions(triton_backend):
    layer, x = make(SCARF, SHAPE, 64)
    with torch.no_grad():
        expected = twin_of(layer.eval()).double()(x.double())
        assert error(layer(x), expected) < 1e-5
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            assert 1e-5 < error(layer(x), expected) < 1e-3


@needs_cuda
@pytest.mark.parametrize("kind", [SCARF, MEFE])
def test_past_two_to_the_31_elements(kind, triton_backend):
    if torch.cuda.mem_get_info()[0] < 55 * 2**30:
        pytest.skip("needs 55 GiB of free GPU memory")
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
