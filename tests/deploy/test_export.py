import copy
import os
from pathlib import Path

import onnx
import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import seafec
from seafec.deploy import ExportError, OnnxModel, SegmenterInfo, export, export_onnx
from tests.twins import randomized

INFO = {"classes": ["soil", "maïs"], "colours": [(0, 0, 0), (0, 255, 0)], "mean": [1] * 3, "std": [2] * 3, "tile": 16}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_one_file_with_dynamic_shapes_and_the_info(tmp_path):
    model, info = randomized(seafec.SEAFEC(3, 2)).eval(), SegmenterInfo(**INFO, scale=0.5)
    path = export_onnx(model, torch.zeros(1, 3, 16, 16), tmp_path / "new" / "m.onnx", info=info)
    assert os.listdir(path.parent) == ["m.onnx"]
    onnx.checker.check_model(path, full_check=True)
    exported, x = OnnxModel(path), torch.randn(5, 3, 23, 9)
    assert exported.info == info
    assert exported.input.shape == ["batch", 3, "height", "width"]
    assert_close(exported(x)[0], model(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_exports_for_evaluation_and_leaves_the_model_alone(tmp_path, dtype):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Dropout(), nn.BatchNorm2d(2).eval()).to(dtype)
    before, x = copy.deepcopy(model), torch.randn(2, 3, 8, 8)
    random_state = torch.get_rng_state()
    exported = OnnxModel(export_onnx(model, x.to(dtype), tmp_path / "m.onnx"))
    assert [module.training for module in model] == [True, True, True, False]
    assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert_close(torch.get_rng_state(), random_state)
    assert_close(exported(x)[0], before.float().eval()(x))


def test_patched_deeplab_with_its_dict_of_outputs(tmp_path):
    model = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(
        weights_backbone=None, num_classes=2, aux_loss=True
    )
    seafec.patch(model, targets="aspp")
    path = export_onnx(randomized(model).eval(), torch.randn(1, 3, 64, 64), tmp_path / "m.onnx")
    x = torch.randn(2, 3, 70, 45)
    assert_close(OnnxModel(path)(x), list(model(x).values()), atol=1e-4, rtol=1e-4)


def test_msea_net_at_sizes_that_need_padding(tmp_path):
    model = seafec.MSEANet(2, 4).eval()
    exported = OnnxModel(export_onnx(model, torch.randn(1, 4, 32, 32), tmp_path / "m.onnx"))
    for x in (torch.randn(2, 4, 70, 97), torch.randn(1, 4, 20, 64)):
        assert_close(exported(x)[0], model(x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Function(lambda x: x * [2][x.shape[2] - 16]), ["batch", 3, 16, 16]),
        (nn.PixelUnshuffle(8), ["batch", 3, "height", "width"]),
        (nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2)), ["batch", 3, 16, 16]),
    ],
)
def test_models_that_refuse_some_sizes(tmp_path, model, shape):
    assert OnnxModel(export_onnx(model, torch.randn(1, 3, 16, 16), tmp_path / "m.onnx")).input.shape == shape


def test_an_operator_that_only_dynamo_knows(tmp_path):
    model = Function(lambda x: torch.fft.fft(x, dim=1).abs())
    x = torch.randn(3, 4, 9, 5)
    assert_close(OnnxModel(export_onnx(model, torch.randn(1, 4, 8, 8), tmp_path / "m.onnx"))(x)[0], model(x))


@pytest.fixture
def torchscript_alone(monkeypatch):
    """Dynamo gets some frozen sizes right."""
    monkeypatch.setattr(export, "EXPORTERS", ["TorchScript"])


@pytest.mark.parametrize(
    ("frozen", "batch"),
    [
        (lambda x: x / int(x.shape[3]), "batch"),
        (lambda x: x[..., : int(x.shape[3]) - 1], "batch"),
        (lambda x: x + 1 if x.shape[3] % 2 else x - 1, "batch"),
        (lambda x: x + 1 if x.shape[2] % 2 else x - 1, "batch"),
        (lambda x: x * len(x), 1),
    ],
)
def test_a_size_frozen_into_the_graph_is_the_only_one_that_the_file_takes(tmp_path, torchscript_alone, frozen, batch):
    x = torch.randn(1, 3, 8, 8)
    with pytest.warns(UserWarning, match="takes only"):
        exported = OnnxModel(export_onnx(Function(frozen), x, tmp_path / "m.onnx"))
    assert exported.input.shape == [batch, 3, 8, 8]
    assert_close(exported(x)[0], frozen(x))
    with pytest.raises(RuntimeError, match="cannot run"):
        exported(torch.randn(1, 3, 9, 9))


def test_a_fixed_size_on_request(tmp_path, recwarn):
    path = export_onnx(nn.Conv2d(3, 2, 1), torch.randn(2, 3, 8, 6), tmp_path / "m.onnx", fixed_size=True)
    assert OnnxModel(path).input.shape == ["batch", 3, 8, 6] and not recwarn


def test_a_wrong_graph_is_caught_and_the_old_file_stays(tmp_path, torchscript_alone):
    (tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(ExportError, match="for an input of shape"):
        export_onnx(Function(lambda x: x + float(torch.jit.is_tracing())), torch.zeros(1, 3, 8, 8), tmp_path / "m.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"classes": "abc", "colours": [(0, 0, 0)] * 3}, "names 3 classes"),
        ({"mean": [0] * 4, "std": [1] * 4}, "normalises 4 bands"),
        ({"colours": [(0, 0, 0)]}, "2 classes but 1 colours"),
        ({"colours": [(0, 0, 0), (0, 0, 256)]}, "from 0 to 255"),
        ({"std": [1, 0, 1]}, "std must be positive"),
        ({"std": [1]}, "for each band"),
    ],
)
def test_info_that_does_not_fit(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        export_onnx(nn.Conv2d(3, 2, 1), torch.randn(1, 3, 8, 8), tmp_path / "m", info=SegmenterInfo(**INFO | change))


def test_a_stored_file_keeps_its_meaning():
    """Its class is the largest of the normalised bands."""
    path = Path(__file__).parents[1] / "stored" / "segmenter-1.onnx"
    colours = [(0, 0, 0), (0, 255, 0), (255, 0, 0)]
    assert OnnxModel(path).info == SegmenterInfo(["soil", "crop", "weed"], colours, [10, 20, 30], [1, 2, 4], 32, 0.5)
    for expected, pixel in enumerate([(30, 50, 90), (20, 50, 80), (20, 40, 80)]):
        image = torch.tensor(pixel, dtype=torch.uint8)[:, None, None].expand(3, 70, 70)
        assert (seafec.predict_tiled(path, image) == expected).all()


def test_a_stored_file_of_format_2_keeps_its_bands_and_resolution():
    info = OnnxModel(Path(__file__).parents[1] / "stored" / "segmenter-2.onnx").info
    assert info == SegmenterInfo(
        "ab", [(0, 0, 0), (255, 0, 255)], [9, 8], [2, 4], 32, 0.5, "uint16", ["red", "nir"], 0.01
    )


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="Upgrade"):
        SegmenterInfo.from_json('{"format": 3}')
