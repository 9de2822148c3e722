"""Synthetic field photos, and the shipped configs cut down to a size that trains in a second."""

from pathlib import Path

import numpy as np
from mmengine.config import Config
from PIL import Image

CONFIGS = Path(__file__).parents[2] / "integrations" / "mmseg"
CLASSES = ["soil=0", "weed=255,0,0", "crop=0,255,0"]
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)


def write_field(root, counts=(("train", 4), ("val", 2), ("test", 2)), shape=(70, 90)):
    random = np.random.default_rng(0)
    for part, count in counts:
        for folder in "images", "masks":
            (root / folder / part).mkdir(parents=True)
        for number in range(count):
            labels = np.zeros(shape, np.uint8)
            for label, (top, left) in enumerate(random.integers(0, 40, (2, 2)), 1):
                labels[top : top + 24, left + 20 * label - 20 : left + 20 * label] = label
            photo = COLOURS[labels] // 2 + random.integers(0, 60, (*shape, 3), np.uint8)
            Image.fromarray(photo).save(root / f"images/{part}/{part}{number}.png")
            Image.fromarray(COLOURS[labels]).save(root / f"masks/{part}/{part}{number}_mask.png")
    return root


def deeplab(depth=50, **patch):
    """The model of deeplabv3_seafec.py with few channels. Without `patch` it is the stock model."""
    model = Config.fromfile(CONFIGS / "deeplabv3_seafec.py").model
    model.backbone.update(depth=depth, base_channels=2, stem_channels=4, init_cfg=None, zero_init_residual=False)
    model.backbone.norm_cfg = model.decode_head.norm_cfg = {"type": "BN"}
    model.decode_head.update(in_channels=16 if depth == 18 else 64, channels=4, dilations=(1, 2, 3))
    if patch:
        model.patch = patch
    else:
        model.type = "EncoderDecoder"
        del model["patch"]
    return model


def write_config(folder, field, recipe):
    """A user's config, outside the repository, that inherits a shipped one."""
    text = f"""
_base_ = {str(CONFIGS / f"{recipe}.py")!r}
loader = dict(num_workers=0, persistent_workers=False, dataset=dict(data_root={str(field)!r}, classes={CLASSES}))
train_dataloader = dict(**loader, batch_size=2)
val_dataloader = test_dataloader = loader
train_cfg = dict(max_epochs=1)
randomness = dict(seed=0)
work_dir = {str(folder / "work")!r}
model = dict(decode_head=dict(num_classes=3), test_cfg=dict(crop_size=(64, 64), stride=(48, 48)))
model["data_preprocessor"] = dict(size=(64, 64))
"""
    if recipe == "msea_net":
        text += "train_dataloader['dataset'] = dict(**loader['dataset'], patches=dict(size=64, scale=0.7))\n"
    else:
        text += """
model["backbone"] = dict(depth=18, base_channels=2, stem_channels=4, init_cfg=None)
model["decode_head"].update(in_channels=16, channels=4, dilations=(1, 2))
_base_.train_dataloader.dataset.pipeline[3].crop_size = (64, 64)
"""
    (folder / "mine.py").write_text(text)
    return folder / "mine.py"
