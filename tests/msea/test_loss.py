import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from seafec import DiceFocalLoss


def batch(classes, shape=(2, 9, 7)):
    logits = 3 * torch.randn(shape[0], classes, *shape[1:])
    return logits.requires_grad_(), torch.randint(max(classes, 2), shape)


@given(classes=st.integers(2, 5), gamma=st.sampled_from([0, 0.5, 2]), weight=st.floats(0, 1), side=st.integers(1, 9))
def test_agrees_with_monai_dice_and_kornia_focal(classes, gamma, weight, side):
    from kornia.losses import focal_loss

    from tests.monai_oracle import DiceLoss

    logits, target = batch(classes, (2, side, 5))
    dice = DiceLoss(include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)
    focal = focal_loss(logits.double(), target, alpha=None, gamma=gamma).sum(1).mean().float()
    expected = weight * dice(logits, target[:, None]) + (1 - weight) * focal
    actual = DiceFocalLoss(dice_weight=weight, gamma=gamma)(logits, target)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)  # Kornia's one-hot adds 1e-6 to every class
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


def test_one_channel_agrees_with_monai():
    from tests.monai_oracle import DiceFocalLoss as Oracle

    logits, target = batch(1)
    oracle = Oracle(sigmoid=True, batch=True, smooth_nr=1, smooth_dr=1, lambda_dice=0.5, lambda_focal=0.5)
    torch.testing.assert_close(DiceFocalLoss()(logits, target), oracle(logits, target[:, None].float()))


def test_without_dice_and_gamma_it_is_cross_entropy():
    logits, target = batch(4)
    target[0, :3] = -100
    torch.testing.assert_close(DiceFocalLoss(dice_weight=0, gamma=0)(logits, target), F.cross_entropy(logits, target))


@pytest.mark.parametrize("ignored", [255, -100, 2])
def test_ignored_pixels_count_as_if_cut_out(ignored):
    logits, target = batch(3)
    target %= 2
    loss = DiceFocalLoss(ignore_index=ignored)
    expected = loss(logits[..., :4], target[..., :4])
    target[..., 4:] = ignored
    actual = loss(logits, target)
    torch.testing.assert_close(actual, expected)
    actual.backward()
    assert not logits.grad[..., 4:].any()


def test_an_ignored_class_adds_no_dice_term():
    target = torch.tensor([[[0, 1, 2, 0]]])
    logits = torch.zeros(1, 3, 1, 4)
    dice_of_class_one = 1 - (2 / 3 + 1) / (3 / 3 + 1 + 1)
    assert DiceFocalLoss(dice_weight=1, ignore_index=2)(logits, target) == pytest.approx(dice_of_class_one)


def test_a_wholly_ignored_batch_costs_nothing():
    logits, target = batch(2)
    loss = DiceFocalLoss(ignore_index=255)(logits, torch.full_like(target, 255))
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_an_image_with_no_weed_rewards_predicting_none():
    logits, target = batch(1)
    target.zero_()
    DiceFocalLoss()(logits, target).backward()
    assert (logits.grad > 0).all()
    assert DiceFocalLoss()(torch.full_like(logits, -30), target) < 1e-6


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_certain_logits_in_half_precision_stay_finite(gamma, dtype):
    logits, target = batch(2, (2, 300, 300))
    logits = (1000 * logits.detach()).to(dtype).requires_grad_()
    loss = DiceFocalLoss(gamma=gamma)(logits, target)
    loss.backward()
    assert loss == DiceFocalLoss(gamma=gamma)(logits.float(), target)
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float32])
def test_takes_masks_of_any_type_with_or_without_a_channel(dtype):
    logits, target = batch(2)
    assert DiceFocalLoss()(logits, target.to(dtype)[:, None]) == DiceFocalLoss()(logits, target)


@pytest.mark.parametrize("value", [255, 2, -1, 0.5])
def test_a_label_that_is_no_class_is_named(value):
    logits, target = batch(2)
    with pytest.raises(ValueError, match=rf"holds \[{value}\]"):
        DiceFocalLoss()(logits, target * value)


def test_wrong_shapes_and_options_are_named():
    logits, target = batch(2)
    with pytest.raises(ValueError, match=r"\(2, 2, 9, 7\) and \(2, 7, 9\)"):
        DiceFocalLoss()(logits, target.mT)
    with pytest.raises(ValueError, match="dice_weight"):
        DiceFocalLoss(dice_weight=2)(logits, target)


def test_compiles_whole():
    logits, target = batch(2)
    compiled = torch.compile(DiceFocalLoss(), fullgraph=True, backend="eager")
    assert compiled(logits, target) == DiceFocalLoss()(logits, target)
