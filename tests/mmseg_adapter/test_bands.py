"""Training on synthetic multispectral images, and the export command."""

import numpy as np
import pytest
import shapely
import torch
from mmengine.config import Config
from mmengine.runner import CheckpointLoader
from mmseg.apis import inference_model, init_model
from mmseg.registry import DATASETS
from PIL import Image

import seafec
from seafec.data.imagery import Imagery
from seafec.data.masks import IGNORE, MaskError
from seafec.deploy import OnnxModel
from seafec.integrations.mmseg import build_runner
from seafec.integrations.mmseg.__main__ import main
from tests.mmseg_adapter import tiny
from tests.mmseg_adapter.test_dataset import LOAD, dataset
from tests.rasters import PLACE, noise, write, write_layer

NAMES = ["nir", "red", "green", "blue", "rededge"]


def multispectral(root, bands, dtype):
    """The photos become GeoTIFFs with a gap, and the training ones the darker."""
    for path in list(tiny.write_field(root).glob("images/*/*")):
        pixels = noise(bands, dtype, (70, 90)) / (2 if "train" in path.name else 1)
        pixels = pixels.astype(dtype) + 1
        pixels[:, :5] = 0
        write(path.with_suffix(".tif"), pixels, NAMES[:bands], nodata=0, interleave="band", **PLACE)
        path.unlink()
    return root


@pytest.mark.parametrize(("bands", "dtype"), [(5, "uint16"), (4, "uint8"), (3, "float32"), (1, "uint16")])
def test_training_and_prediction_see_the_same_pixels(tmp_path, bands, dtype):
    config = Config.fromfile(tiny.write_config(tmp_path, multispectral(tmp_path, bands, dtype), "msea_net"))
    config.model.backbone = {"type": "ResNet", "depth": 18, "base_channels": 4, "stem_channels": 4}
    runner = build_runner(config)
    assert next(iter(runner.train_dataloader))["inputs"][0].shape == (bands, 49, 63)
    data = runner.train_dataloader.dataset
    whole = dataset(tmp_path, imagery=data.metainfo["imagery"], pipeline=[*LOAD, {"type": "PackSegInputs"}])[0]
    assert (whole["data_samples"].gt_sem_seg.data[0] == IGNORE).all(1).tolist() == [True] * 5 + [False] * 65
    normalised = runner.model.data_preprocessor({"inputs": [whole["inputs"]]})["inputs"][0, :, 5:]
    torch.testing.assert_close(normalised.mean((1, 2)), torch.zeros(bands), atol=1e-4, rtol=0)
    torch.testing.assert_close(normalised.std((1, 2)), torch.ones(bands), atol=1e-3, rtol=0)


def test_five_bands_train_from_rgb_weights_resume_and_export(tmp_path):
    path = tiny.write_config(tmp_path, multispectral(tmp_path, 5, "uint16"), "deeplabv3_seafec")
    rgb = torch.randn(4, 3, 7, 7)
    torch.save({"conv1.weight": rgb}, tmp_path / "rgb.pth")
    start = f"model['backbone']['init_cfg'] = dict(type='Pretrained', checkpoint={str(tmp_path / 'rgb.pth')!r})\n"
    path.write_text(path.read_text() + start + "optim_wrapper = dict(optimizer=dict(lr=0))\n")
    main(["train", str(path)])
    main(["train", str(path), "--resume", "--cfg-options", "train_cfg.max_epochs=2"])
    checkpoint = tmp_path / "work/epoch_2.pth"
    first = CheckpointLoader.load_checkpoint(str(checkpoint))["state_dict"]["backbone.conv1.weight"]
    torch.testing.assert_close(first[:, 1:4], rgb * 3 / 5)

    main(["export", str(path), str(checkpoint)])
    info = OnnxModel(checkpoint.with_suffix(".onnx")).info
    assert (info.band_names, info.dtype, info.resolution, info.tile) == (tuple(NAMES), "uint16", 0.5, 64)
    assert (info.classes, info.mean) == (("soil", "weed", "crop"), pytest.approx([16400] * 5, rel=0.02))
    pixels = noise(5, "uint16", (64, 64))
    model = init_model(str(tmp_path / "work/mine.py"), str(checkpoint), device="cpu")
    expected = inference_model(model, pixels.transpose(1, 2, 0).astype(np.float32)).seg_logits.data
    exported = seafec.predict_tiled(checkpoint.with_suffix(".onnx"), pixels, logits=True)
    torch.testing.assert_close(exported, expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(SystemExit, match="not trained with this config"):
        main(["export", str(path), str(checkpoint), "--cfg-options", "model.decode_head.num_classes=4"])


def test_a_stock_config_in_bgr_exports_with_its_own_threshold(tmp_path):
    model = tiny.deeplab(18)
    model.data_preprocessor.update(bgr_to_rgb=False, size=(64, 64))
    model.decode_head.update(num_classes=2, out_channels=1, threshold=0.3, align_corners=True)
    model.test_cfg = {"mode": "whole"}
    steps = [LOAD[0], {"type": "Resize", "scale": (64, 64)}, {"type": "PackSegInputs"}]
    Config({"model": model, "test_pipeline": steps, "test_dataloader": {"dataset": {"pipeline": steps}}}).dump(
        config := str(tmp_path / "stock.py")
    )
    stock = init_model(config, device="cpu")
    torch.save({"state_dict": stock.state_dict(), "meta": {"dataset_meta": {"classes": "ab"}}}, tmp_path / "a.pth")
    with pytest.raises(SystemExit, match="Give --scale"):
        main(["export", config, str(tmp_path / "a.pth")])
    main(["export", config, str(tmp_path / "a.pth"), "--scale", "1"])
    pixels = noise(shape=(64, 64))
    chance = inference_model(stock, pixels[::-1].transpose(1, 2, 0).copy()).seg_logits.data[0]
    exported = seafec.predict_tiled(tmp_path / "a.onnx", pixels, logits=True)[1]
    torch.testing.assert_close(exported, chance.logit() - torch.tensor(0.3).logit(), rtol=1e-3, atol=1e-3)


def test_bands_are_never_dropped_or_spoiled(tmp_path):
    imagery = {"bands": NAMES, "dtype": "uint16"}
    with pytest.raises(MaskError, match=r"has 5 bands.*fits the model"):
        dataset(multispectral(tmp_path, 5, "uint16"))
    with pytest.raises(MaskError, match="PhotoMetricDistortion"):
        dataset(tmp_path, imagery=imagery, pipeline=[*LOAD, {"type": "PhotoMetricDistortion"}])
    expected = dataset(tmp_path, imagery=imagery)[0]["img"]
    pixels = Imagery(**imagery).read(first := tmp_path / "images/train/train0.tif")[0].transpose(2, 0, 1)
    write(first, pixels[::-1].astype("uint16"), NAMES[::-1], nodata=0, **PLACE)
    np.testing.assert_array_equal(dataset(tmp_path, imagery=imagery)[0]["img"], expected)
    first.unlink()
    Image.new("RGB", (90, 70)).save(first.with_suffix(".png"))
    with pytest.raises(ValueError, match=r"train0\.png has 3 bands"):
        Imagery.measure(sorted(first.parent.iterdir()))


def test_the_parts_of_a_mosaic_share_no_block(tmp_path):
    write(tmp_path / "field.tif", noise(shape=(200, 200)), **PLACE)
    write_layer(tmp_path / "weed.geojson", [shapely.Point(100, 100).buffer(90)], "EPSG:4326")
    prefix = {"img_path": "field.tif", "seg_map_path": "weed.geojson"}
    config = {"type": "MaskFolderDataset", "data_root": str(tmp_path), "data_prefix": prefix, "pipeline": LOAD}
    config |= {"classes": ["soil", "weed"], "polygons": {"tile": 16, "cache": str(tmp_path / "tiles")}}
    parts = [DATASETS.build({**config, "part": part}) for part in ("train", "val", "test")]
    blocks = [{pair.photo.parent for pair in part.pairs} for part in parts]
    assert all(blocks) and sum(map(len, blocks)) == len(set.union(*blocks)) == len(list(tmp_path.glob("*/*/images/*")))
    assert parts[0][0]["img"].shape == (16, 16, 3) and parts[0].metainfo["resolution"] == 0.5
    with pytest.raises(MaskError, match="needs part="):
        DATASETS.build(config)
