"""Run a torch module or an ONNX file for inference."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seafec.deploy.info import METADATA_KEY, SegmenterInfo
from seafec.extras import needs


class OnnxModel:
    """An ONNX file in ONNX Runtime, on a CUDA GPU where the installed build has one. Called like a module."""

    def __init__(self, path: str | os.PathLike[str], *, cpu: bool = False) -> None:
        with needs("export"):
            import onnxruntime

        if not Path(path).is_file():
            raise FileNotFoundError(f"There is no model file {path}.")
        cuda = not cpu and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # every error that it would log is also raised
        try:
            self.session = onnxruntime.InferenceSession(
                os.fspath(path), options, providers=["CUDAExecutionProvider"] * cuda + ["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ValueError(f"{path} is not an ONNX model, or is truncated or damaged. {error}") from error
        self.input = self.session.get_inputs()[0]
        stored = self.session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        self.info = SegmenterInfo.from_json(stored) if stored else None

    def __call__(self, x: Tensor) -> list[Tensor]:
        x = x.half() if self.input.type == "tensor(float16)" else x.float()
        try:
            outputs = self.session.run(None, {self.input.name: x.numpy(force=True)})
        except Exception as error:
            raise RuntimeError(f"The model cannot run on an input of shape {tuple(x.shape)}. {error}") from error
        return [torch.from_numpy(output) for output in outputs]


@contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each submodule has its own mode back."""
    modes = {module: module.training for module in model.modules()} if isinstance(model, nn.Module) else {}
    try:
        # A module from torch.export refuses eval(), and its mode is already fixed in its graph.
        if isinstance(model, nn.Module) and "eval" not in vars(model):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def tensors_in(output: Any) -> list[Tensor]:
    """A model's outputs as a flat list. The main one is first in torchvision, timm and Ultralytics."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in tensors_in(item)]
    return [output] if isinstance(output, Tensor) else []
