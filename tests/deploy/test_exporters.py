"""Torch's own exporters on our layers, traced at one size and run at others, with nothing switched."""

import inspect
import io

import onnx
import openvino
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import seafec
from seafec import EEBA, MEFE, MSCA, SCARF, SEAFEC, Sobel
from seafec.deploy import OnnxModel
from tests.parity import cases, error
from tests.twins import randomized

pytestmark = pytest.mark.filterwarnings("ignore")

DYNAMIC = (dict.fromkeys((0, 2, 3), Dim.AUTO),)


def patched_resnet():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), torchvision.models.resnet.BasicBlock(8, 8))
    seafec.patch(model)
    return model


MODELS = {
    "seafec-grid": lambda: SEAFEC(3, 6, 3, 2, dilation=2, groups=3, bias=True, pooling="grid", scales=(1, 5)),
    "scarf-1x1": lambda: SCARF(3, 4, 1),
    "scarf-5x5-kept": lambda: SCARF.from_conv(nn.Conv2d(3, 4, 5, 2)),
    "mefe-unpadded": lambda: MEFE(3, 4, 3, 2, 0, scales=(3,)),
    "msca-eeba-sobel": lambda: nn.Sequential(MSCA(3, 8), EEBA(8), Sobel()),
    "patched-resnet": patched_resnet,
}


def load_onnx(path):
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    exported = OnnxModel(path)
    return lambda x: exported(x)[0]


def onnx_torchscript(model, example, path):
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(model, (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return load_onnx(path)


def onnx_dynamo(model, example, path):
    torch.onnx.export(model, (example,), path, dynamic_shapes=DYNAMIC, dynamo=True, verbose=False)
    return load_onnx(path)


def torch_export(model, example, path):
    program = torch.export.export(model, (example,), dynamic_shapes=DYNAMIC)
    assert "seafec" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    return program.module()


def jit_trace(model, example, path):
    traced, file = torch.jit.trace(model, example, check_trace=False), io.BytesIO()
    assert "seafec::" not in str(traced.inlined_graph)
    torch.jit.save(traced, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


CASES = [(name, exporter) for name in MODELS for exporter in (onnx_torchscript, onnx_dynamo, torch_export, jit_trace)]
CASES.remove(("scarf-5x5-kept", onnx_dynamo))  # takes as long as all the other dynamo cases


@pytest.mark.parametrize(("name", "exporter"), CASES)
@pytest.mark.usefixtures("torchscript")
def test_exports_with_dynamic_shapes(name, exporter, tmp_path):
    model = randomized(MODELS[name]()).eval()
    exported = exporter(model, torch.randn(2, 3, 64, 96), tmp_path / "m.onnx")
    for shape in [(3, 3, 77, 67), (1, 3, 105, 70)]:
        x = torch.randn(shape)
        with torch.no_grad():
            expected = model(x)
            assert_close(exported(x), expected, atol=1e-4 * float(expected.abs().max()), rtol=0)


@given(cases(), st.sampled_from([SEAFEC, SEAFEC, SCARF, MEFE]), st.sampled_from([1, 300]), st.booleans())
def test_the_rearranged_graph_computes_the_equation(tmp_path, case, kind, amplitude, dynamic):
    """An amplitude of 300 gives logits that overflow without the softmax's shift."""
    arguments, shape = case
    known = inspect.signature(kind).parameters
    layer = randomized(kind(**{name: value for name, value in arguments.items() if name in known})).eval()
    x = amplitude * torch.randn(shape)
    if dynamic:
        exported = onnx_torchscript(layer, F.pad(x, [0, 5, 0, 2]), tmp_path / "m.onnx")
    else:
        torch.onnx.export(layer, (x,), tmp_path / "m.onnx", dynamo=False)
        exported = load_onnx(tmp_path / "m.onnx")
    with torch.no_grad():
        assert error(exported(x), layer.double()(x.double())) < 1e-4


@pytest.mark.parametrize("size", [1, 3])
def test_openvino_takes_windows_larger_than_the_map(tmp_path, size):
    layer, x = randomized(SEAFEC(20, 8, size, 2)).eval(), torch.randn(2, 20, 5, 9)
    path = seafec.export_onnx(layer, torch.randn(1, 20, 30, 30), tmp_path / "m.onnx")
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_close(torch.from_numpy(compiled(x.numpy())[0]), layer(x), atol=1e-4, rtol=1e-4)
    assert "LeakyRelu" in {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("change", ["hook", "swap", "train", "double"])
@pytest.mark.usefixtures("torchscript")
def test_tracing_follows_what_was_done_to_the_children(change):
    layer, x = randomized(SCARF(3, 4)).eval(), torch.randn(2, 3, 9, 9)
    if change == "hook":
        layer.expand.register_forward_hook(lambda module, inputs, output: 2 * output)
    elif change == "swap":
        layer.act = nn.GELU().eval()
    elif change == "train":
        layer.train()
    else:
        layer, x = layer.double(), x.double()
    assert_close(torch.jit.trace(layer, x, check_trace=False)(x), layer(x))
