"""Everything that the import changes in Ultralytics, which has no plug-in hook."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import ultralytics.nn
from ultralytics.engine.model import Model
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn import tasks
from ultralytics.utils import dist, torch_utils

from seafec.integrations.ultralytics import building, flops, loading, training
from seafec.integrations.ultralytics.conv import SeafecConv
from seafec.integrations.ultralytics.places import PLACEMENTS
from seafec.patching import LAYERS, register_finisher, register_preset


def install() -> None:
    _wrap(tasks, building.parse_model)
    ultralytics.nn.parse_model = tasks.parse_model
    _wrap(tasks.BaseModel, loading.load)
    _wrap(Model, training.train)
    _wrap(Model, training.tune)
    _wrap(BaseTrainer, training.build_optimizer)
    _wrap(dist, training.generate_ddp_file)
    _wrap(torch_utils, flops.get_flops)
    # The checkpoints of 0.1.0 name the classes by these paths.
    released = [
        (SeafecConv, f"{__package__}.SeafecConv"),
        *((cls, f"seafec.{cls.__name__}") for cls in LAYERS.values()),
    ]
    torch.serialization.add_safe_globals([SeafecConv, *LAYERS.values(), *released])

    register_finisher("ultralytics.nn.tasks.BaseModel", building.record)
    register_finisher("ultralytics.engine.model.Model", building.forget_stock_model)
    for placement in PLACEMENTS:
        register_preset(
            placement, "ultralytics.nn.tasks.BaseModel", functools.partial(building.preset_convs, placement)
        )


def _wrap(owner: Any, ours: Callable[..., Any]) -> None:
    """Put `ours` in place of the function of the same name, which it receives as its first argument."""
    current = getattr(owner, ours.__name__)
    if hasattr(current, "wrapped_by_seafec"):
        return

    @functools.wraps(current)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(current, *args, **kwargs)

    vars(wrapper)["wrapped_by_seafec"] = True
    setattr(owner, ours.__name__, wrapper)
