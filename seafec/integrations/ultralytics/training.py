"""See that training, in this process or in new ones, gets the model that the user has."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from seafec.integrations.ultralytics.conv import our_layers


def train(stock: Callable[..., Any], yolo: Any, *args: Any, **kwargs: Any) -> Any:
    """A `YOLO` without a checkpoint trains what its yaml file says, whatever has been done to it since."""
    if not yolo.ckpt and getattr(yolo.model, "differs_from_yaml_file", False):
        yolo.ckpt = {"model": yolo.model}
    return stock(yolo, *args, **kwargs)


def tune(stock: Callable[..., Any], yolo: Any, *args: Any, **kwargs: Any) -> Any:
    """Each trial is a new `yolo` process, to which older releases give only the name of the model's first file."""
    if not our_layers(yolo.model):
        return stock(yolo, *args, **kwargs)
    overrides = yolo.overrides
    with tempfile.TemporaryDirectory() as folder:
        yolo.overrides = overrides | {"model": _write_start(yolo.model, Path(folder))}
        try:
            return stock(yolo, *args, **kwargs)
        finally:
            yolo.overrides = overrides


def build_optimizer(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Early 8.4 gives Muon our 3-D ECA filter, which it cannot take. Later releases give it to SGD, as here."""
    optimizer = stock(trainer, *args, **kwargs)
    groups = optimizer.param_groups
    for muon in (group for group in groups if group.get("use_muon")):
        if filters := [weight for weight in muon["params"] if weight.ndim == 3]:
            alike = (group for group in groups if all(group[key] == muon[key] for key in ("lr", "weight_decay")))
            next(group for group in alike if not group["use_muon"])["params"] += filters
            muon["params"] = [weight for weight in muon["params"] if weight.ndim != 3]
    return optimizer


def generate_ddp_file(stock: Callable[..., str], trainer: Any, *args: Any, **kwargs: Any) -> str:
    """Make the script that each GPU's process runs import the adapter first."""
    script = Path(stock(trainer, *args, **kwargs))
    if our_layers(trainer.model) and not script.with_suffix(".pt").exists():
        # Older releases hand over no model, only the name of the file that it first came from.
        script.unlink()
        trainer.args.model = _write_start(trainer.model, trainer.wdir)
        script = Path(stock(trainer, *args, **kwargs))
    first = f"import sys\nsys.path[:] = {sys.path!r}\nimport {__package__}\n"
    script.write_text(first + script.read_text(encoding="utf-8"), encoding="utf-8")
    return str(script)


def _write_start(model: Any, folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model}, folder / "start.pt")
    return str(folder / "start.pt")
