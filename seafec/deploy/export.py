"""Export to ONNX, and prove the file against torch before it gets its name."""

import copy
import os
import tempfile
import warnings
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

from seafec.deploy.classify import CLASSIFIER_KEY, ClassifierInfo
from seafec.deploy.info import METADATA_KEY, SegmenterInfo
from seafec.deploy.runtime import OnnxModel, evaluating, tensors_in
from seafec.extras import needs

OPSET = 18
TOLERANCE = 1e-3  # of an output's largest value
EXPORTERS = ("TorchScript", "dynamo")

Case = tuple[Tensor, list[Tensor]]  # an input, and torch's outputs for it


class ExportError(RuntimeError):
    """No exporter gave a file that computes what the model does."""


class FlatOutputs(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(self.model(x)))


def export_onnx(
    model: nn.Module,
    example: Tensor,
    path: str | os.PathLike[str],
    *,
    info: SegmenterInfo | ClassifierInfo | None = None,
    fixed_size: bool = False,
) -> Path:
    """Write `model`, in evaluation mode and fp32, as one ONNX file of standard operators.

    Batch, height and width are dynamic, except those that the model's graph is right for at one value alone. ONNX
    Runtime must reproduce torch on the example and at other sizes, or `ExportError` is raised and `path` is left as
    it was. The model is not changed.

    Args:
        model: Takes one batch of images. Returns a tensor, or lists or dicts of them.
        example: A batch `(B, C, H, W)` like those that the model will see.
        path: The file to write. Its input is `image`, and its outputs are `output`, `output1` and so on.
        info: What `seafec segment` or `seafec classify` needs to know. It is stored in the file.
        fixed_size: Keep the example's height and width, which runs faster. A classifier's `info` implies it.
    """
    with needs("export"):
        import onnx
        import onnxruntime  # noqa: F401

    if example.ndim != 4:
        raise ValueError(f"The example must be a batch (B, C, H, W), not {tuple(example.shape)}.")
    path = Path(path)
    if any(t.is_floating_point() and (t.dtype != torch.float32 or not t.is_cpu) for t in model.state_dict().values()):
        model = copy.deepcopy(model).to("cpu", torch.float32)
    model, example = FlatOutputs(model), example.detach().to("cpu", torch.float32)

    with evaluating(model):
        cases = reference_cases(model, example)
        if isinstance(info, ClassifierInfo):
            info.check(*cases[0])
        elif info:
            check_info(info, *cases[0])
        # The cases to serve with every axis free, with a free batch alone, and with none.
        choices = [cases, [case for case in cases if case[0].shape[1:] == example.shape[1:]], cases[:1]]
        if fixed_size or isinstance(info, ClassifierInfo):
            del choices[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        failures = {}
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            draft = Path(folder, "draft")
            # TorchScript's exporter is many times quicker. Dynamo's knows more operators.
            for served, name in product({len(served): served for served in choices}.values(), EXPORTERS):
                try:
                    write_graph(model, served, draft, name == "dynamo")
                    graph = onnx.load(draft)
                    if custom := {node.domain for node in graph.graph.node} - {"", "ai.onnx"}:
                        raise ExportError(f"it uses operators from outside the standard: {sorted(custom)}")
                    if info:
                        key = CLASSIFIER_KEY if isinstance(info, ClassifierInfo) else METADATA_KEY
                        graph.metadata_props.add(key=key, value=info.to_json())
                    onnx.save(graph, draft)
                    check_outputs(exported := OnnxModel(draft, cpu=True), served)
                except Exception as error:
                    failures[name] = f"With the {name} exporter: {error}"
                    continue
                if len(served) < len(choices[0]):
                    shape = exported.input.shape
                    warnings.warn(f"{path} takes only {shape}: the model's graph holds for no other.", stacklevel=2)
                return draft.replace(path)
    raise ExportError("\n".join([f"{path} was not written.", *failures.values()]))


def reference_cases(model: nn.Module, example: Tensor) -> list[Case]:
    """The example, then other batches and sizes, leaving out the sizes that the model itself refuses."""
    batch, _, height, width = example.shape
    cases = [(example, list(model(example)))]
    if not cases[0][1] or not all(output.isfinite().all() for output in cases[0][1]):
        raise ValueError("The model must return finite tensors for the example.")
    generator = torch.Generator().manual_seed(0)
    # Noise, because a blank example would hide most faults.
    spread = float(example.std(correction=0)) or 1.0
    for shapes in (
        [(batch, height + 13, width + 39)],  # uneven, to find padding and rounding that were frozen
        [(batch, height + more, width + 2 * more) for more in (32, 64)],
        [(2 if batch == 1 else 1, height, width)],
    ):
        for b, h, w in shapes:
            x = example.mean() + spread * torch.randn(b, example.shape[1], h, w, generator=generator)
            try:
                cases.append((x, list(model(x))))
                break
            except Exception:  # models refuse a size in any way that they like
                continue
    return cases


def check_info(info: SegmenterInfo, example: Tensor, outputs: list[Tensor]) -> None:
    if example.shape[1] != info.bands:
        raise ValueError(f"info normalises {info.bands} bands, but the example has {example.shape[1]}.")
    if outputs[0].ndim != 4 or max(outputs[0].shape[1], 2) != len(info.classes):
        raise ValueError(f"info names {len(info.classes)} classes, but the model returns {tuple(outputs[0].shape)}.")


def write_graph(model: nn.Module, cases: list[Case], path: Path, dynamo: bool) -> None:
    example, outputs = cases[0]
    names = [f"output{index or ''}" for index in range(len(outputs))]
    axes = {
        axis: ("batch", "bands", "height", "width")[axis]
        for axis in varying_axes([x for x, _ in cases])  # a model that takes one size alone keeps it
    }
    if dynamo:
        with needs("export"):
            import onnxscript  # noqa: F401

        # torch.export takes a batch of one to be a constant.
        example = torch.cat([example, example])[:2] if 0 in axes else example
        shapes = (dict.fromkeys(axes, torch.export.Dim.AUTO),)
        options: dict = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
    else:
        named = {"image": axes}
        for index, name in enumerate(names):
            varying = varying_axes([expected[index] for _, expected in cases])
            named[name] = {axis: f"{name}_{axis}" for axis in varying}
        options = {"dynamic_axes": named}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporters guess at what may go wrong, and we check
        torch.onnx.export(
            model, (example,), path, input_names=["image"], output_names=names, opset_version=OPSET, dynamo=dynamo,
            **options,
        )  # fmt: skip


def varying_axes(tensors: list[Tensor]) -> list[int]:
    return [axis for axis in range(tensors[0].ndim) if len({tensor.shape[axis] for tensor in tensors}) > 1]


def check_outputs(exported: OnnxModel, cases: list[Case]) -> None:
    for x, outputs in cases:
        for actual, expected in zip(exported(x), outputs, strict=True):
            where = f"for an input of shape {tuple(x.shape)}"
            if actual.shape != expected.shape:
                raise ExportError(f"{where} the file returns {tuple(actual.shape)}, and torch {tuple(expected.shape)}")
            error, largest = (actual.double() - expected.double()).abs().max(), expected.double().abs().max()
            if not error <= TOLERANCE * largest + 1e-6:
                raise ExportError(f"{where} the file is off by {error:.3g}, in outputs of up to {largest:.3g}")
