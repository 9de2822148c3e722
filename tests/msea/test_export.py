"""A graph captured at one size must be right at others, whether or not they need padding."""

import pytest
import torch

from seafec import MSEANet

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPES = [(1, 4, 33, 47), (3, 4, 64, 96), (1, 4, 70, 64)]
TINY = (1, 4, 5, 7)


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return MSEANet(2, in_channels=4).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def program(net):
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    return torch.export.export(net, (torch.randn(2, 4, 64, 96),), dynamic_shapes=(sizes,))


def assert_matches(net, run, shapes):
    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(torch.as_tensor(run(x)), net(x), rtol=1e-4, atol=1e-4)


def onnx_runner(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda x: session.run(None, {"image": x.numpy()})[0]


def test_fx(net):
    assert_matches(net, torch.fx.symbolic_trace(net), [*SHAPES, TINY])


@pytest.mark.usefixtures("torchscript")
def test_jit_trace(net):
    assert_matches(net, torch.jit.trace(net, torch.randn(1, 4, 32, 32), check_trace=False), [*SHAPES, TINY])


def test_torch_export(net, program):
    assert not any("seafec" in str(node.target) for node in program.graph.nodes)
    assert_matches(net, program.module(), SHAPES)


def test_onnx_from_torch_export(net, program, tmp_path):
    torch.onnx.export(program, (), tmp_path / "net.onnx", dynamo=True, verbose=False)
    assert_matches(net, onnx_runner(tmp_path / "net.onnx"), [*SHAPES, TINY])


def test_onnx_from_torchscript(net, tmp_path):
    import openvino

    path, axes = tmp_path / "net.onnx", {"image": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(net, (torch.randn(1, 4, 64, 64),), path, input_names=["image"], dynamic_axes=axes, dynamo=False)
    assert_matches(net, onnx_runner(path), [*SHAPES, TINY])
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_matches(net, lambda x: compiled(x.numpy())[0], [SHAPES[0], TINY])
