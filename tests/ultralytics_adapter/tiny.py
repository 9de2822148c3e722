"""A detector small enough to train in seconds, and synthetic squares for it to find."""

import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

from seafec.integrations.ultralytics.conv import our_layers

SIZE = 64
ROOT = Path(__file__).parents[2]


def table(conv="Conv", c2f="C2f", c3k2="C3k2", **options):
    def row(module, *args):
        return [-1, 1, module, [*args, dict(options)] if options and module not in ("Conv", "C2f", "C3k2") else [*args]]

    backbone = [
        row("Conv", 8, 3, 2),
        row(conv, 16, 3, 2),
        row(c2f, 16, True),
        row("Conv", 16, 3, 2),
        row(c3k2, 16, False),
    ]
    return {"nc": 2, "scales": {"n": [1, 1, 1024]}, "backbone": backbone, "head": [[[4], 1, "Detect", ["nc"]]]}


def ours(**options):
    return table("SEAFEC", "C2f_SEAFEC", "C3k2_SEAFEC", **options)


class WithoutAnchors(yaml.SafeDumper):
    """Ultralytics refuses them."""

    def ignore_aliases(self, data):
        return True


def write_yaml(path, content):
    Path(path).write_text(yaml.dump(content, Dumper=WithoutAnchors))
    return str(path)


def write_dataset(folder, counts=(("train", 32), ("val", 8))):
    rng = np.random.default_rng(0)
    for part, count in counts:
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True)
        for index in range(count):
            pixels, side = rng.integers(0, 60, (SIZE, SIZE, 3), dtype=np.uint8), int(rng.integers(18, 28))
            x, y = rng.integers(0, SIZE - side, 2)
            pixels[y : y + side, x : x + side, index % 2] = 255
            Image.fromarray(pixels).save(folder / "images" / part / f"{index}.png")
            box = np.array([x + side / 2, y + side / 2, side, side]) / SIZE
            (folder / "labels" / part / f"{index}.txt").write_text(f"{index % 2} {' '.join(map(str, box))}\n")
    parts = {part: f"images/{part}" for part, _ in counts}
    return write_yaml(folder / "data.yaml", {**parts, "names": ["red", "green"]})


def settings(data, folder, **changes):
    plain = dict.fromkeys(["mosaic", "hsv_h", "hsv_s", "hsv_v", "scale", "warmup_epochs", "close_mosaic", "workers"], 0)
    run = {"data": data, "project": str(folder), "name": "run", "exist_ok": True, "plots": False, "device": "cpu"}
    steps = {"epochs": 1, "imgsz": SIZE, "batch": 4, "nbs": 4, "optimizer": "AdamW", "lr0": 1e-3}
    return plain | run | steps | changes


def train(model, data, folder, **changes):
    model.train(**settings(data, folder, **changes))
    return model


def photos(data):
    return sorted(Path(data).parent.glob("images/val/*.png"))


def boxes(model, data, **options):
    """The best box of each validation photo: corners, confidence and class."""
    results = (
        model.predict(photo, **{"imgsz": SIZE, "conf": 0.01, "verbose": False} | options) for photo in photos(data)
    )
    return torch.stack([result.boxes.data[0] for (result,) in results])


def outputs(yolo, training=False):
    """Every tensor that the network returns for a fixed batch, in one vector."""
    network = deepcopy(yolo.model).train(training)
    x = torch.rand(2, network.yaml["channels"], SIZE, 96, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return torch.cat([tensor.flatten() for tensor in torch.utils._pytree.tree_leaves(network(x))])


def assert_same_outputs(first, second):
    for training in (False, True):
        torch.testing.assert_close(outputs(first, training), outputs(second, training), atol=1e-4, rtol=1e-4)


def structure(yolo):
    return {name: (type(layer).__name__, layer.arguments()) for name, layer in our_layers(yolo.model).items()}


def python(*arguments):
    """What a new process prints."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
