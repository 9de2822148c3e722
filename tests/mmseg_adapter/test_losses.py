import pytest
import torch
import torch.nn.functional as F
from mmseg.registry import METRICS, MODELS
from torch.testing import assert_close

import seafec

WEIGHTED = {"type": "WeightedCrossEntropyLoss", "class_weight": [0.5, 1.0, 4.0]}


@pytest.fixture
def batch():
    target = torch.randint(3, (2, 8, 8))
    target[:, :, 6:] = 255  # as padding leaves it
    return torch.randn(2, 3, 8, 8, requires_grad=True), target


def test_dice_focal_is_the_package_loss(batch):
    loss = MODELS.build({"type": "DiceFocalLoss", "gamma": 1.0, "loss_weight": 0.4})
    assert_close(loss(*batch, ignore_index=255), 0.4 * seafec.DiceFocalLoss(gamma=1.0, ignore_index=255)(*batch))


def test_class_weights_with_label_255(batch):
    expected = F.cross_entropy(*batch, torch.tensor(WEIGHTED["class_weight"]), ignore_index=255)
    assert_close(MODELS.build(WEIGHTED)(*batch, ignore_index=255), expected)


@pytest.mark.parametrize("config", [{"type": "DiceFocalLoss"}, WEIGHTED])
def test_a_pixel_sampler_leaves_pixels_out(batch, config):
    (logits, target), loss = batch, MODELS.build(config)
    weight = torch.ones(2, 8, 8)
    weight[:, 4:] = 0
    assert_close(loss(logits, target, weight=weight), loss(logits[:, :, :4], target[:, :4]))
    assert loss(logits, target, weight=0 * weight) == 0


def test_validation_loss_of_one_channel_undoes_the_sigmoid():
    logits, target = torch.randn(1, 8, 8), torch.randint(2, (1, 8, 8))
    metric = METRICS.build({"type": "ValidationLoss", "loss": {"type": "DiceFocalLoss"}})
    metric.process(None, [{"seg_logits": {"data": logits.sigmoid()}, "gt_sem_seg": {"data": target}}])
    assert metric.evaluate(1) == {"val/loss": pytest.approx(seafec.DiceFocalLoss()(logits[None], target).item())}
