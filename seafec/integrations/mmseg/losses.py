"""Losses for a decode head, and a metric that reports one on the validation split."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.evaluator import BaseMetric
from mmseg.registry import METRICS, MODELS
from torch import Tensor, nn

from seafec.data.masks import IGNORE
from seafec.losses import dice_focal_loss


@MODELS.register_module()
class DiceFocalLoss(nn.Module):
    """`seafec.DiceFocalLoss`, with the head's ignore label. Unlike mmseg's `FocalLoss` it needs no compiled op."""

    def __init__(
        self,
        dice_weight: float = 0.5,
        gamma: float = 2.0,
        smooth: float = 1.0,
        loss_weight: float = 1.0,
        loss_name: str = "loss_dice_focal",
    ) -> None:
        super().__init__()
        self.options = {"dice_weight": dice_weight, "gamma": gamma, "smooth": smooth}
        self.loss_weight, self.loss_name = loss_weight, loss_name

    def forward(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = IGNORE
    ) -> Tensor:
        target = _sampled(target, weight, ignore_index)
        return self.loss_weight * dice_focal_loss(logits, target, ignore_index=ignore_index, **self.options)


@MODELS.register_module()
class WeightedCrossEntropyLoss(nn.Module):
    """Cross-entropy with class weights. mmseg's own fails on them as soon as a crop is padded with label 255."""

    class_weight: Tensor

    def __init__(self, class_weight: Sequence[float], loss_weight: float = 1.0, loss_name: str = "loss_ce") -> None:
        super().__init__()
        self.loss_weight, self.loss_name = loss_weight, loss_name
        self.register_buffer("class_weight", torch.tensor(class_weight, dtype=torch.float32), persistent=False)

    def forward(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = IGNORE
    ) -> Tensor:
        target = _sampled(target, weight, ignore_index)
        labelled = target != ignore_index
        weights = self.class_weight.float()[target * labelled] * labelled
        # On CUDA, cross_entropy's own sum over a map is not deterministic.
        losses = F.cross_entropy(logits.float(), target, ignore_index=ignore_index, reduction="none")
        return self.loss_weight * (weights * losses).sum() / weights.sum().clamp_min(1e-12)


def _sampled(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """A head's pixel sampler gives each pixel a weight of 0 or 1."""
    return target if weight is None else target.masked_fill(weight == 0, ignore_index)


@METRICS.register_module()
class ValidationLoss(BaseMetric):
    """Reports `val/loss`, the mean over images of a loss, for early stopping and `save_best`."""

    default_prefix = "val"

    def __init__(self, loss: dict, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.loss = MODELS.build(loss)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            logits = sample["seg_logits"]["data"][None]
            if logits.shape[1] == 1:  # mmseg has already turned a single channel into a probability
                logits = logits.logit(1e-6)
            target = sample["gt_sem_seg"]["data"].to(logits.device)
            self.results.append(self.loss(logits, target, ignore_index=IGNORE).item())

    def compute_metrics(self, results: list[float]) -> dict[str, float]:
        return {"loss": sum(results) / len(results)}
