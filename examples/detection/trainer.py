"""Ultralytics' trainer, with what it has no setting for."""

from argparse import Namespace
from typing import Any

import torch
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import torch_utils

import seafec


def keep_threads() -> None:
    """Ultralytics takes up to 8 cores whatever OMP_NUM_THREADS says, and sweeps side by side then stall each other."""
    threads = min(torch.get_num_threads(), 8)
    vars(torch_utils).update(NUM_THREADS=threads, cpu_threads=lambda *_: threads)  # releases differ in which they read


def trainer_class(flags: Namespace) -> type:
    """A class that carries `flags`, because the processes of a multi-GPU run each make their own trainer."""

    class Trainer(DetectionTrainer):
        def build_optimizer(self, model: Any, *args: Any, **kwargs: Any) -> Any:
            optimizer = super().build_optimizer(model, *args, **kwargs)
            if flags.new_lr_mult == flags.new_decay_mult == 1:
                return optimizer
            new = set(seafec.added_parameters(model).values())
            for group in list(optimizer.param_groups):
                moved = [parameter for parameter in group["params"] if parameter in new]
                group["params"] = [parameter for parameter in group["params"] if parameter not in new]
                rates = {"lr": flags.new_lr_mult, "weight_decay": flags.new_decay_mult}
                if moved:
                    optimizer.add_param_group(group | {"params": moved} | {k: group[k] * rates[k] for k in rates})
            return optimizer

        def _model_train(self) -> None:
            """Ultralytics calls this as each epoch starts, and validates and saves the last one whatever is set."""
            super()._model_train()
            self.args.val = self.args.save = (self.epoch + 1) % flags.val_every == 0

    return Trainer
