"""The paper's classification recipe on MMEngine's Runner."""

import copy
import math
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from common.epochs import ShortEpochs
from common.precision import Bf16OptimWrapper
from common.processes import is_main, world_size
from common.variants import paramwise_config
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from tqdm import tqdm

import seafec.integrations.mmengine  # noqa: F401
from classification.classifier import Classifier, Scores
from classification.photos import Photos
from seafec.data.splits import Split

SCHEDULES = ("plateau", "cosine", "one-cycle")


def schedule(args: Namespace, steps_per_epoch: int, rates: list[float]) -> dict[str, Any]:
    if args.schedule == "plateau":
        return {"type": "ReduceOnPlateauLR", "monitor": "loss", "rule": "less", "factor": 0.1, "patience": 3}
    steps = {"by_epoch": False, "end": math.ceil(args.epochs) * steps_per_epoch}
    if args.schedule == "cosine":
        return {"type": "CosineAnnealingLR", "eta_min": 0, **steps}
    return {"type": "OneCycleLR", "eta_max": rates, **steps}  # one number would undo --new-lr-mult


class InPlaceRunner(Runner):
    """Trains the model where it is. The stock Runner takes any GPU that it sees, and needs one for torchrun."""

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        return MMDistributedDataParallel(module=model) if self.distributed else model


class Progress(Hook):
    """Shows a bar, records each epoch, and ends training on the weights that validated best."""

    def __init__(self, classifier: Classifier, title: str) -> None:
        self.classifier, self.title = classifier, title
        self.history: list[dict[str, float]] = []

    def before_train(self, runner: Runner) -> None:
        self.bar = tqdm(desc=self.title, total=runner.max_iters, unit="step", disable=None if is_main() else True)

    def before_train_epoch(self, runner: Runner) -> None:
        self.losses: list[Tensor] = []
        self.started, self.started_cpu = time.perf_counter(), time.process_time()

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.losses.append(outputs["loss"].detach())
        self.bar.update()

    def after_train_epoch(self, runner: Runner) -> None:
        epoch = {"epoch": runner.epoch + 1, "train_loss": torch.stack(self.losses).mean().item()}
        times = {"seconds": time.perf_counter() - self.started, "cpu_seconds": time.process_time() - self.started_cpu}
        self.history.append(epoch | times)

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self.history[-1] |= {"val_loss": metrics["loss"], "val_accuracy": metrics["accuracy"]}
        self.bar.set_postfix_str(f"epoch {runner.epoch}: validation accuracy {metrics['accuracy']:.1f}")
        if max(self.history, key=lambda row: (row["val_accuracy"], -row["val_loss"])) is self.history[-1]:
            self.best = copy.deepcopy(self.classifier.state_dict())

    def after_train(self, runner: Runner) -> None:
        self.bar.close()
        self.classifier.load_state_dict(self.best)


def fit(
    classifier: Classifier, photos: Photos, split: Split, seed: int, folder: Path, args: Namespace
) -> list[dict[str, float]]:
    """Train `classifier` in place, and return a row for each epoch. The test split is not read."""
    batch_size, uneven = divmod(args.batch_size, world_size())
    if uneven:
        raise ValueError(f"--batch-size {args.batch_size} does not divide among {world_size()} processes.")

    def loader(indices: list[int], training: bool) -> DataLoader:
        subset = Subset(photos, indices)
        sampler = ShortEpochs(subset, args.epochs if training else 1, batch_size, shuffle=training, seed=seed)
        drop_last = training and len(sampler) > batch_size  # BatchNorm fails on a last batch of one
        workers = 0 if photos.in_memory else args.workers
        return DataLoader(subset, batch_size, sampler=sampler, num_workers=workers, drop_last=drop_last)

    batches = loader(split.train, training=True)
    progress = Progress(classifier, folder.name)
    optimizer = {"type": "Adam", "lr": args.lr, "weight_decay": args.weight_decay, "fused": True}
    kind, paramwise = Bf16OptimWrapper if args.bf16 else OptimWrapper, paramwise_config(classifier, args)
    wrapper = build_optim_wrapper(classifier, {"type": kind, "optimizer": optimizer, "paramwise_cfg": paramwise})
    InPlaceRunner(
        classifier,
        work_dir=str(folder),
        experiment_name=folder.name,
        train_dataloader=batches,
        train_cfg={"by_epoch": True, "max_epochs": math.ceil(args.epochs)},
        optim_wrapper=wrapper,
        param_scheduler=schedule(args, len(batches), [group["lr"] for group in wrapper.param_groups]),
        val_dataloader=loader(split.val, training=False),
        val_cfg={},
        val_evaluator=[Scores()],
        default_hooks={"checkpoint": None, "logger": None, "timer": None, "runtime_info": None},
        custom_hooks=[progress],
        launcher="pytorch" if world_size() > 1 else "none",
        randomness={"seed": seed},
        log_level="ERROR",
    ).train()
    return progress.history


@torch.no_grad()
def predict(classifier: Classifier, photos: Photos, indices: list[int], batch_size: int) -> tuple[Tensor, Tensor]:
    """The logits and the true labels of these photos."""
    classifier.eval()
    batches = [(classifier(batch).cpu(), labels) for batch, labels in DataLoader(Subset(photos, indices), batch_size)]
    logits, labels = zip(*batches, strict=True)
    return torch.cat(logits), torch.cat(labels)
