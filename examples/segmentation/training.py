"""One run on MMEngine's runner: train, take the best weights, score them once, and export them."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmengine.device.utils
import numpy as np
import torch
from common.compare import beats_chance
from common.cost import measure_cost
from common.processes import is_main, world_size
from common.sweep import Run
from common.variants import paramwise_config
from mmengine.config import Config
from mmengine.dist import barrier
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.hooks import Hook
from mmengine.registry import MODELS
from mmengine.runner import Runner
from mmengine.runner.loops import TestLoop

from seafec.data.imagery import Imagery
from seafec.deploy.overlay import as_picture, shown_bands
from seafec.extras import needs
from seafec.integrations.mmseg import build_runner, export_segmenter
from seafec.integrations.mmseg.runner import unwrapped
from segmentation.data import FieldData
from segmentation.figures import save_confusion, save_overlays
from segmentation.pretrained import write_backbone_weights
from segmentation.recipes import run_config
from segmentation.scores import boundary_counts, confusion_matrix, summarise


def train_and_score(args: Namespace, data: FieldData, run: Run) -> dict[str, float]:
    if not args.no_onnx:
        with needs("export"):  # now, not after hours of training
            import onnxruntime  # noqa: F401
    _use_device(args.device)
    config = run_config(args, data, run)
    backbone = run.folder / "backbone.pth"
    pretrained = args.model == "deeplabv3" and not args.scratch
    if is_main():
        data.write_lists(run)
        config.dump(str(run.folder / "config.py"))
        if pretrained:
            write_backbone_weights(args, backbone)
    barrier()
    if pretrained:
        config.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": str(backbone)}

    runner = build_runner(config)
    model, imagery = unwrapped(runner), Imagery(**config.train_dataloader.dataset.imagery)
    runner.optim_wrapper["paramwise_cfg"] = paramwise_config(model, args)
    runner.register_hook(progress := Progress(run.name))
    runner.train()

    if is_main():
        if not (best := list(run.folder.glob("best_*.pth"))):
            raise ValueError(f"{run.name} diverged: its validation loss was never a number. Lower --lr.")
        best[0].rename(run.folder / "best.pth")
        for spare in backbone, run.folder / Path(config.filename).name:  # the runner's own copy of config.py
            spare.unlink(missing_ok=True)
    barrier()
    checkpoint = runner.load_checkpoint(str(run.folder / "best.pth"))
    scorer = Evaluator(PhotoScores(data, imagery, run.folder, args.boundary_tolerance))
    scores = TestLoop(runner, config.test_dataloader, scorer).run()
    if not is_main():
        return {}
    print(f"{run.name}: {'validation' if args.val_only else 'test'} mIoU {scores['miou']:.2f}", flush=True)
    epochs = {"best_epoch": checkpoint["meta"]["epoch"], "epochs": args.epochs * progress.epochs / runner.max_epochs}
    cost = measure_cost(model, args.image_size)
    if not args.no_onnx:
        export_segmenter(config, run.folder / "best.pth", run.folder / "model.onnx")
    return {**scores, "val_loss": progress.losses[epochs["best_epoch"]], **epochs, **cost}


def load_model(args: Namespace, run: Run) -> torch.nn.Module:
    model = MODELS.build(Config.fromfile(run.folder / "config.py").model | {"_scope_": "mmseg"})
    model.load_state_dict(torch.load(run.folder / "best.pth", "cpu")["state_dict"])
    return model.to(args.device)


def _use_device(name: str) -> None:
    """MMEngine has no setting for this: it takes the current GPU whenever it sees one."""
    kind, _, index = name.partition(":")
    mmengine.device.utils.DEVICE = kind
    if kind == "cuda" and index and world_size() == 1:
        torch.cuda.set_device(int(index))


class Progress(Hook):
    """One line for each validation, in place of MMEngine's log."""

    def __init__(self, name: str) -> None:
        self.name, self.epochs = name, 0
        self.losses: dict[int, float] = {}

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self.epochs, self.losses[runner.epoch] = runner.epoch, metrics["val/loss"]
        if is_main():
            scores = f"validation loss {metrics['val/loss']:.4f}, mIoU {metrics['mIoU']:.2f}"
            print(f"{self.name}: epoch {runner.epoch}/{runner.max_epochs}, {scores}", flush=True)


class PhotoScores(BaseMetric):
    """Scores whole photos, and draws each: the weed errors, the true mask and the predicted one."""

    default_prefix = ""

    def __init__(self, data: FieldData, imagery: Imagery, folder: Path, tolerance: int) -> None:
        super().__init__()
        self.data, self.imagery, self.folder, self.tolerance = data, imagery, folder, tolerance

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        legend, classes = self.data.legend, len(self.data.legend.names)
        for sample in data_samples:
            truth, predicted = (sample[key]["data"][0].cpu().numpy() for key in ("gt_sem_seg", "pred_sem_seg"))
            edges = boundary_counts(truth, predicted, classes, self.tolerance)
            self.results.append((confusion_matrix(truth, predicted, classes), edges))
            photo = Path(sample["img_path"])
            target = self.folder / "overlays" / f"{photo.relative_to(self.data.images)}.jpg"
            pixels, valid = self.imagery.read(photo)
            picture = as_picture(pixels.transpose(2, 0, 1)[shown_bands(self.imagery.bands)], valid)
            save_overlays(picture, truth, predicted, legend.names, legend.indices_of(self.data.weeds), target)

    def compute_metrics(self, results: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
        confusion, boundaries = (np.sum(counts, 0) for counts in zip(*results, strict=True))
        save_confusion(confusion, self.data.legend.names, self.folder)
        return summarise(confusion, boundaries, self.data.legend.names) | {"learned": beats_chance(confusion)}
