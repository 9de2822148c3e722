"""Take a small model of every timm and torchvision family through patch, a training step, save, load and export.

python -m benchmarks.families [FAMILY...] writes a row for each family, and resumes where its CSV ends.
"""

import argparse
import copy
import csv
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from timm.utils import reparameterize_model
from torch import nn

import seafec
from seafec.deploy.runtime import tensors_in

Builder = Callable[[], nn.Module]
COLUMNS = "family", "model", "outcome", "layers", "parameters", "multiply_adds", "onnx_input", "message"
SMALL = re.compile(r"atto|femto|pico|nano|tiny|small|xs|_[bmnt]0|_[01]\d0|_00|_[ts]\b|18|26|50|121|400mf")


def families() -> dict[str, dict[str, Builder]]:
    found: dict[str, dict[str, Builder]] = defaultdict(dict)
    for module in timm.list_modules():
        for name in timm.list_models(module=module, exclude_filters="test_*"):
            found[f"timm.{module}"][name] = partial(timm.create_model, name)
    models = torchvision.models
    for group, options in ((models, {}), (models.segmentation, {"weights_backbone": None})):
        for name in models.list_models(group):
            builder = models.get_model_builder(name)
            found["torchvision." + builder.__module__.rpartition(".")[2]][name] = partial(builder, **options)
    return found


def smallest(builders: dict[str, Builder]) -> str:
    """By parameters, among those whose names suggest it."""

    def size(name: str) -> float:
        try:
            with torch.device("meta"):
                return sum(parameter.numel() for parameter in builders[name]().parameters())
        except (RuntimeError, NotImplementedError):  # some read a tensor while they are built
            return float("inf")

    return min([name for name in builders if SMALL.search(name)] or builders, key=size)


def sweep(build: Builder, folder: Path) -> dict[str, Any]:
    """Raises at the first step that fails. A refusal by `patch` is an outcome."""
    torch.manual_seed(0)
    stock, outcome = build().eval(), "patched"
    config = getattr(stock, "pretrained_cfg", {})
    # Attention is often tied to one size, and Inception's auxiliary head needs 299 pixels.
    side = 299 if isinstance(stock, torchvision.models.Inception3) else config.get("input_size", [224])[-1]
    x = torch.randn(2, 3, side, side)
    with suppress(RuntimeError, AssertionError, IndexError, ValueError), torch.no_grad():
        if config and not config.get("fixed_input_size") and not config.get("min_input_size"):
            stock(smaller := torch.randn(2, 3, 128, 128))
            x = smaller
    try:
        seafec.patch(copy.deepcopy(stock))
    except ValueError as error:
        if "reparameterize_model" not in str(error):
            return {"outcome": "refused", "message": str(error).partition(". ")[0]}
        stock, outcome = reparameterize_model(stock).eval(), "patched once merged"
    model = copy.deepcopy(stock)
    report = seafec.patch(model, example=x[:1])

    def output(model: nn.Module) -> torch.Tensor:
        return tensors_in(model(x))[0]

    with torch.no_grad():
        expected = output(stock)
        assert (output(model) - expected).norm() <= 1e-4 * expected.norm(), "patching changed the predictions"
    added = seafec.added_parameters(model)
    output(model.train()).square().mean().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in added.values()), "a gradient is missing"
    torch.optim.Adam(added.values(), 1e-3).step()
    seafec.save(model.eval(), folder / "model.safetensors")
    with torch.no_grad():
        assert torch.equal(output(seafec.load(stock, folder / "model.safetensors")), output(model)), "load differs"
    exported = seafec.deploy.OnnxModel(seafec.export_onnx(model, x[:1], folder / "model.onnx"))
    assert report.multiply_adds_after and report.multiply_adds_before
    return {
        "outcome": outcome,
        "layers": len(report),
        "parameters": round(report.parameters_after / report.parameters_before, 3),
        "multiply_adds": round(report.multiply_adds_after / report.multiply_adds_before, 3),
        "onnx_input": "x".join(map(str, exported.input.shape)),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.families", description=__doc__)
    parser.add_argument("families", nargs="*", help="such as timm.mobilenetv3 or torchvision.vgg (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/families.csv"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("a+", newline="", buffering=1) as file, tempfile.TemporaryDirectory() as folder:
        file.seek(0)
        done, writer = {row[0] for row in csv.reader(file)}, csv.DictWriter(file, COLUMNS)
        if not done:
            writer.writeheader()
        for family, builders in families().items():
            if family in done or family not in (args.families or [family]):
                continue
            name = smallest(builders)
            try:
                row = sweep(builders[name], Path(folder))
            except Exception as error:
                row = {"outcome": "failed", "message": repr(error)[:500]}
            writer.writerow({"family": family, "model": name, **row})
            print(family, name, *row.values(), flush=True)


if __name__ == "__main__":
    main()
