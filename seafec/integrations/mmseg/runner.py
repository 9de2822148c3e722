"""MMEngine's runner, for one process or those of torchrun, on GPUs or CPUs."""

import copy
import os
from typing import Any

import torch.distributed as dist
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from seafec.data.masks import MaskError
from seafec.integrations.mmseg.imagery import adapt_rgb_weights, dicts_in, find_imagery, set_imagery


def build_runner(config: Config) -> Runner:
    """`Runner.from_cfg`, which also fits the model to the data's bands, checks its classes and joins CPU processes."""
    config = copy.deepcopy(config)
    if imagery := find_imagery(config):
        set_imagery(config, imagery)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        config.launcher = "pytorch"
        if get_device() == "cpu":
            if not dist.is_initialized():
                dist.init_process_group("gloo")  # MMEngine's launcher would ask for a GPU
            for module in dicts_in(config.model):
                if module.get("type") == "SyncBN":  # which runs on GPUs only
                    module["type"] = "BN"
            unused = config.get("find_unused_parameters", False)
            config.model_wrapper_cfg = {
                "device_ids": None,
                "broadcast_buffers": False,
                "find_unused_parameters": unused,
            }
    runner = Runner.from_cfg(config)
    runner.register_hook(_ClassCountCheck())
    if imagery and not imagery.is_photos:
        adapt_rgb_weights(unwrapped(runner).backbone, imagery.bands)
    return runner


def unwrapped(runner: Runner) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


class _ClassCountCheck(Hook):
    def before_train(self, runner: Runner) -> None:
        classes = getattr(runner.train_dataloader.dataset, "metainfo", {}).get("classes")
        for name, head in unwrapped(runner).named_modules():
            if classes and hasattr(head, "conv_seg") and head.num_classes != len(classes):
                raise MaskError(
                    f"model.{name}.num_classes is {head.num_classes}, but the data has {len(classes)} classes: "
                    f"{', '.join(classes)}."
                )
