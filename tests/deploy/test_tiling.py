import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from seafec.deploy import SegmenterInfo, export_onnx, predict_tiled
from seafec.deploy.blending import best_class, lay_tiles
from seafec.deploy.tiling import fill_gaps
from tests.monai_oracle import sliding_window_inference

sides = st.integers(1, 70)


def local_model():
    """Looks two pixels each way."""
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 3, padding=1)).requires_grad_(False)


def global_model():
    return nn.Sequential(local_model(), nn.InstanceNorm2d(3, affine=True)).requires_grad_(False)


@given(st.integers(1, 300), st.integers(1, 64), st.integers(0, 63))
def test_weights_sum_to_one_everywhere(length, tile, overlap):
    total = torch.zeros(length)
    for start, stop, weight in lay_tiles(length, tile, overlap % tile):
        assert stop - start == min(tile, length) and weight.min() >= 0
        total[start:stop] += weight
    assert_close(total, torch.ones(length))


@given(sides, sides, st.integers(20, 40), st.integers(8, 17), st.integers(1, 5))
def test_a_local_model_matches_the_whole_image(height, width, tile, overlap, batch_size):
    model, image = local_model(), torch.randn(3, height, width)
    logits = predict_tiled(model, image, tile, overlap, batch_size=batch_size, logits=True)
    assert_close(logits, model(image))
    assert_close(predict_tiled(model, image, tile, overlap, batch_size=batch_size), logits.argmax(0))


def test_matches_monai_without_overlap():
    model, image = global_model(), torch.randn(3, 64, 96)
    expected = sliding_window_inference(image[None], 32, 4, model, overlap=0)[0]
    assert_close(predict_tiled(model, image, 32, 0, logits=True), expected)


@pytest.mark.parametrize("overlap", [0.25, 0.5, 0.75])
def test_matches_monai_given_the_same_window(overlap):
    model, image, shared = global_model(), torch.randn(3, 101, 75), int(32 * overlap)
    from_edge = torch.minimum(torch.arange(32), torch.arange(32).flip(0)) + 0.5
    window = ((from_edge - shared / 4) / (shared / 2)).clamp(0, 1)
    expected = sliding_window_inference(image[None], 32, 4, model, overlap, roi_weight_map=torch.outer(window, window))
    inner = np.s_[:, shared:-shared, shared:-shared]  # MONAI fades tiles at the image's own edge too
    assert_close(predict_tiled(model, image, 32, overlap, logits=True)[inner], expected[0][inner])


def test_an_onnx_file_matches_its_model(tmp_path):
    model, image = global_model(), torch.randn(3, 50, 77)
    path = export_onnx(model, torch.randn(1, 3, 32, 32), tmp_path / "m.onnx")
    assert_close(predict_tiled(str(path), image.numpy(), 32, logits=True), predict_tiled(model, image, 32, logits=True))


def test_an_onnx_file_of_fixed_shape(tmp_path):
    model, image = nn.Conv2d(3, 3, 1), torch.randn(3, 20, 77)
    torch.onnx.export(model, (torch.randn(1, 3, 32, 32),), tmp_path / "m.onnx", dynamo=False)
    assert_close(predict_tiled(tmp_path / "m.onnx", image, 32, logits=True), model(image))


def test_info_normalises_raw_pixels(tmp_path):
    info = SegmenterInfo("abc", [(0, 0, 0)] * 3, [1000, 2000, 3000], [500, 600, 700], tile=32, dtype="uint16")
    model, raw = local_model(), np.random.default_rng(0).integers(0, 4096, (50, 60, 3), np.uint16)
    expected = model(torch.tensor((raw - info.mean) / info.std).float().permute(2, 0, 1))
    path = export_onnx(model, torch.randn(1, 3, 32, 32), tmp_path / "m.onnx", info=info)
    assert_close(predict_tiled(path, raw.transpose(2, 0, 1), logits=True), expected)
    assert_close(predict_tiled(model, raw.transpose(2, 0, 1), info=info, logits=True), expected)
    with pytest.raises(ValueError, match="raw uint16 pixels itself, but the image is float32"):
        predict_tiled(path, torch.rand(3, 50, 60))


def test_scale_matches_reducing_the_whole_image():
    info = SegmenterInfo("abc", [(0, 0, 0)] * 3, [0] * 3, [1] * 3, tile=32, scale=0.5, dtype="float32")
    model, image = local_model(), torch.randn(1, 3, 120, 150)
    reduced = nn.functional.interpolate(image, scale_factor=0.5, mode="bilinear", antialias=True)
    expected = nn.functional.interpolate(model(reduced), scale_factor=2, mode="bilinear")
    assert_close(predict_tiled(model, image[0], overlap=16, info=info, logits=True), expected[0])


def test_dicts_coarse_logits_and_single_logits():
    image = torch.ones(1, 40, 64)
    image[..., 24:] = -1
    classes = predict_tiled(lambda x: {"out": nn.functional.avg_pool2d(x, 4), "aux": -x}, image, 16)
    assert_close(classes, (image[0] > 0).long())


def test_a_small_image_for_a_model_that_needs_multiples():
    model, image = nn.Sequential(nn.PixelUnshuffle(8), nn.PixelShuffle(8)), torch.randn(3, 5, 45)
    assert_close(predict_tiled(model, image, 32, logits=True), image)


def test_runs_in_evaluation_mode_and_the_models_dtype_and_changes_nothing():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Dropout(), nn.BatchNorm2d(3).eval()).double()
    image = torch.randn(3, 40, 40)
    logits = predict_tiled(model, image, 16, logits=True)
    assert [module.training for module in model] == [True, True, True, False]
    assert not model[1].running_mean.any() and not logits.requires_grad
    assert_close(logits, model.eval()(image[None].double())[0].float())


def test_a_module_from_torch_export():
    model, image = local_model(), torch.randn(3, 50, 50)
    program = torch.export.export(model, (image[None, :, :32, :32].contiguous(),))
    assert_close(predict_tiled(program.module(), image, 32, batch_size=1, logits=True), model(image))


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (torch.zeros(1, 3, 8, 8), {"tile": 8}, r"must be \(C, H, W\)"),
        (torch.zeros(3, 0, 8), {"tile": 8}, r"must be \(C, H, W\)"),
        (torch.zeros(3, 8, 8, dtype=torch.uint8), {"tile": 8}, "Normalise it"),
        (torch.full((3, 8, 8), torch.nan), {"tile": 8}, "NaN"),
        (torch.zeros(3, 8, 8), {}, "Give `tile`"),
        (torch.zeros(3, 8, 8), {"tile": 8, "overlap": 8}, "overlap"),
        (torch.zeros(3, 8, 8), {"tile": 8, "overlap": -1}, "overlap"),
        (torch.zeros(3, 8, 8), {"tile": 8, "batch_size": 0}, "batch size"),
    ],
)
def test_bad_arguments(image, options, cause):
    with pytest.raises(ValueError, match=cause):
        predict_tiled(local_model(), image, **options)


@given(st.integers(1, 300))
def test_best_class_is_argmax_ties_included(classes):
    logits = torch.randint(0, 200, (classes, 9, 7)).float()
    assert_close(best_class(logits).long(), logits.argmax(0))


@given(sides, sides, st.floats(0, 1))
def test_gaps_are_filled_from_the_data_alone(height, width, share):
    tile, valid = torch.randn(2, height, width), torch.rand(height, width) < share
    valid[height // 3, -1] = True
    filled = fill_gaps(tile.where(valid, torch.nan), valid)
    assert torch.isin(filled, tile[:, valid]).all()
    assert_close(filled[:, valid], tile[:, valid])
