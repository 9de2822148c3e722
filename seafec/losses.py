"""MSEA-Net's loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seafec.ops.torch_private import assert_on_device


def dice_focal_loss(
    logits: Tensor,
    target: Tensor,
    *,
    dice_weight: float = 0.5,
    gamma: float = 2.0,
    smooth: float = 1.0,
    ignore_index: int = -100,
) -> Tensor:
    """The functional form of `DiceFocalLoss`."""
    if not (0 <= dice_weight <= 1 and gamma >= 0 and smooth > 0):
        raise ValueError(
            f"Expected 0 <= dice_weight <= 1, gamma >= 0, smooth > 0; got {dice_weight}, {gamma}, {smooth}"
        )
    target = _labels(target, logits, ignore_index)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))  # sums over pixels overflow fp16
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)  # softmax(0, z) is sigmoid(z)
    log_p = F.log_softmax(logits, 1).flatten(2)
    labelled = target != ignore_index
    classes = torch.arange(logits.shape[1], device=logits.device)[:, None]
    truth = (target == classes) & labelled

    log_p_true = torch.where(truth, log_p, 0).sum(1)
    # A power below 1 has an infinite slope at 0, which a certain pixel reaches.
    doubt = (-log_p_true.expm1()).clamp_min(1e-12)
    focal = -(doubt**gamma * log_p_true).sum() / labelled.sum().clamp_min(1)

    p, truth = log_p[:, 1:].exp() * labelled, truth[:, 1:]
    overlap, total = (p * truth).sum((0, 2)), (p + truth).sum((0, 2))
    scored = classes[1:, 0] != ignore_index
    dice = ((1 - (2 * overlap + smooth) / (total + smooth)) * scored).sum() / scored.sum().clamp_min(1)
    return dice_weight * dice + (1 - dice_weight) * focal


def _labels(target: Tensor, logits: Tensor, ignore_index: int) -> Tensor:
    """The target as (B, 1, pixels) integers, once it is known to hold classes and to fit the logits."""
    shape = (logits.shape[0], *logits.shape[2:])
    if logits.dim() < 3 or target.shape not in (shape, (shape[0], 1, *shape[1:])):
        raise ValueError(
            f"Expected logits (B, classes, H, W) and a target (B, H, W) of class indices; "
            f"got {tuple(logits.shape)} and {tuple(target.shape)}"
        )
    labels, classes = target.long(), max(logits.shape[1], 2)
    if not torch.compiler.is_compiling():
        wrong = (labels != target) | ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
        advice = (
            f"but the classes are 0 to {classes - 1} and ignore_index is {ignore_index}. "
            "Map the mask's values to class indices, or set ignore_index."
        )
        if target.is_cuda or target.is_meta:  # as in cross_entropy, since reading the answer would stall every step
            assert_on_device(~wrong.any(), f"The target holds other values, {advice}")
        elif wrong.any():
            raise ValueError(f"The target holds {target[wrong].unique()[:5].tolist()}, {advice}")
    return labels.reshape(shape[0], 1, -1)


class DiceFocalLoss(nn.Module):
    """`dice_weight * Dice + (1 - dice_weight) * focal`, for logits (B, classes, H, W) and class indices (B, H, W).

    Class 0 is the background. One channel is read as the logit of class 1. Dice is taken over the whole batch for
    each other class, and averaged; the focal term is the mean over pixels. Pixels labelled `ignore_index` count in
    neither, and any other label that is not a class is an error.
    """

    def __init__(
        self, *, dice_weight: float = 0.5, gamma: float = 2.0, smooth: float = 1.0, ignore_index: int = -100
    ) -> None:
        super().__init__()
        self.dice_weight, self.gamma, self.smooth, self.ignore_index = dice_weight, gamma, smooth, ignore_index

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return dice_focal_loss(
            logits,
            target,
            dice_weight=self.dice_weight,
            gamma=self.gamma,
            smooth=self.smooth,
            ignore_index=self.ignore_index,
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in ("dice_weight", "gamma", "smooth", "ignore_index"))
