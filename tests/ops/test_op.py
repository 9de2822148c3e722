import pytest
import torch

import seafec
from benchmarks.suite.layers import inputs_saved
from seafec import MEFE, SCARF, SEAFEC
from seafec.ops.describe import describe
from tests.parity import error
from tests.twins import randomized


@pytest.mark.parametrize(
    "build",
    [
        lambda: SEAFEC(6, 4),
        lambda: SEAFEC(8, 4, stride=2, norm=False).eval(),
        lambda: SCARF(4, 4, norm=False),
        lambda: MEFE(5, 4),
    ],
)
def test_opcheck(build):
    layer = randomized(build())
    x = torch.randn(2, layer.in_channels, 9, 7, requires_grad=True)
    spec, parameters, buffers, _ = describe(layer, x)
    fields = "numba", False, *spec.flatten()
    torch.library.opcheck(torch.ops.seafec.layer, (x, parameters, buffers, *fields))
    call = x.detach(), [parameter.detach() for parameter in parameters], buffers, *fields
    y, _, *kept = torch.ops.seafec.layer(*call)
    torch.library.opcheck(torch.ops.seafec.layer_backward, (kept, torch.randn_like(y), *call))


def test_inductor_with_changing_sizes():
    torch.compiler.reset()
    layer = randomized(SEAFEC(6, 4)).eval()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for shape in [(2, 6, 9, 17), (3, 6, 20, 11)]:
            x = torch.randn(shape)
            assert torch.equal(compiled(x), layer(x))


def test_the_fused_path_is_the_default():
    layer, x = SEAFEC(4, 4), torch.randn(2, 4, 9, 9)
    with seafec.backend("numba"):
        fused = layer(x)
    with seafec.backend("reference"):
        plain = layer(x)
    assert torch.equal(layer(x), fused) and not torch.equal(fused, plain) and error(fused, plain.double()) < 1e-5


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda layer, x: (layer.double(), x.double()), "float64"),
        (lambda layer, x: (layer.to("meta"), x.to("meta")), "runs on the CPU"),
        (lambda layer, x: (layer, x.half()), "the weights are torch.float32"),
        (lambda layer, x: (SEAFEC(4, 4, 9), x), "up to 7x7"),
        (lambda layer, x: (layer.mefe.fuse.register_forward_hook(print) and layer, x), "has a hook"),
    ],
)
def test_a_forced_backend_says_why_it_cannot_run(prepare, message):
    layer, x = prepare(SEAFEC(4, 4), torch.randn(2, 4, 9, 9))
    with pytest.raises(seafec.BackendError, match=message), seafec.backend("numba"):
        layer(x)


def test_unknown_backend():
    with pytest.raises(ValueError, match="auto, reference, numba, triton"), seafec.backend("cuda"):
        pass


@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize(("backend", "limit"), [("numba", 6), ("reference", 10)])
def test_bytes_saved_for_the_backward_pass(norm, backend, limit):
    with seafec.backend(backend):
        assert 1 <= inputs_saved(SEAFEC(64, 64, norm=norm), torch.randn(2, 64, 56, 56, requires_grad=True)) <= limit
