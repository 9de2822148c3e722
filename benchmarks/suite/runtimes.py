"""A module in ONNX Runtime and in OpenVINO, at a fixed shape, in float32, on as many threads as torch has."""

import io
from collections.abc import Iterator

import onnxruntime
import openvino
import torch
from torch import Tensor, nn

from benchmarks.suite.race import OURS, Race, Run, inference


def exported(module: nn.Module, x: Tensor) -> dict[str, Run]:
    file, inputs = io.BytesIO(), {"x": x.contiguous().numpy()}
    torch.onnx.export(module, (x.contiguous(),), file, input_names=["x"], opset_version=19, dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
    session = onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
    core, config = (
        openvino.Core(),
        {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()},
    )
    request = core.compile_model(core.read_model(file.getvalue()), "CPU", config).create_infer_request()
    return {
        "ONNX Runtime": lambda: session.run(None, inputs)[0],
        "OpenVINO": lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0],
    }


def exported_races(name: str, weights: str, stock: nn.Module, ours: nn.Module, x: Tensor) -> Iterator[Race]:
    expected, floors = inference(ours.eval(), x)(), exported(stock.eval(), x)
    for runtime, run in exported(ours, x).items():
        if not (error := (torch.as_tensor(run()) - expected).norm() / expected.norm()) < 1e-4:
            raise RuntimeError(f"{name} in {runtime} differs from torch by {error:.2g}")
        case = "x".join(map(str, x.shape))
        yield Race(f"exported {name}", case, weights, runtime, {"stock": floors[runtime], OURS: run})
