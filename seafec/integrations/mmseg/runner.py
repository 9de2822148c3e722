"""MMEngine's runner, for one process or those of torchrun, on GPUs or CPUs."""

import os

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from seafec.data.masks import MaskError


def build_runner(config: Config) -> Runner:
    """`Runner.from_cfg`, which also checks the heads against the data's classes and lets CPU processes join up."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        config = Config(config.to_dict(), filename=config.filename)
        config.launcher = "pytorch"
        if get_device() == "cpu":
            if not dist.is_initialized():
                dist.init_process_group("gloo")  # MMEngine's launcher would ask for a GPU
            _use_plain_batch_norm(config.model)
            unused = config.get("find_unused_parameters", False)
            config.model_wrapper_cfg = {
                "device_ids": None,
                "broadcast_buffers": False,
                "find_unused_parameters": unused,
            }
    runner = Runner.from_cfg(config)
    runner.register_hook(_ClassCountCheck())
    return runner


def _use_plain_batch_norm(config: object) -> None:
    """SyncBatchNorm runs on GPUs only."""
    if isinstance(config, dict):
        if config.get("type") == "SyncBN":
            config["type"] = "BN"
        config = list(config.values())
    for item in config if isinstance(config, list | tuple) else ():
        _use_plain_batch_norm(item)


class _ClassCountCheck(Hook):
    def before_train(self, runner: Runner) -> None:
        model: torch.nn.Module = runner.model.module if is_model_wrapper(runner.model) else runner.model
        classes = getattr(runner.train_dataloader.dataset, "metainfo", {}).get("classes")
        for name, head in model.named_modules():
            if classes and hasattr(head, "conv_seg") and head.num_classes != len(classes):
                raise MaskError(
                    f"model.{name}.num_classes is {head.num_classes}, but the data has {len(classes)} classes: "
                    f"{', '.join(classes)}."
                )
