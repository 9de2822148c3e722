"""The built wheel, away from the checkout and without any extra."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

WITHOUT_EXTRAS = """
import importlib, importlib.metadata, json, sys

sys.path.insert(0, sys.argv[1])
extras = "onnx onnxruntime onnxscript rasterio PIL tqdm ultralytics mmseg mmcv mmengine torchvision timm"
sys.modules.update(dict.fromkeys(extras.split()))  # importing one now fails as if it were not installed

import seafec, torch

assert seafec.__file__.startswith(sys.argv[1])
with seafec.backend("reference"):
    assert seafec.predict_tiled(seafec.SEAFEC(3, 2), torch.randn(3, 20, 30), 16).shape == (20, 30)
command = next(importlib.metadata.distributions(path=sys.argv[1:2])).entry_points["seafec"].load()
uses = {
    "export_onnx": lambda: seafec.export_onnx(torch.nn.ReLU(), torch.zeros(1, 1, 4, 4), "m.onnx"),
    "predict_tiled": lambda: seafec.predict_tiled("m.onnx", torch.zeros(1, 4, 4), 4),
    "segment": lambda: command(["segment", "m.onnx", "a.tif", "--out", "out"]),
    "classify": lambda: command(["classify", "m.onnx", "a.jpg"]),
    "yolo": lambda: command(["yolo", "help"]),
    "ultralytics": lambda: importlib.import_module("seafec.integrations.ultralytics"),
    "mmseg": lambda: importlib.import_module("seafec.integrations.mmseg"),
}
messages = {}
for name, use in uses.items():
    try:
        use()
    except (SystemExit if name in ("segment", "classify", "yolo") else ImportError) as error:
        messages[name] = str(error)
print(json.dumps(messages))
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "seafec", source / "seafec", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "_install_seafec_from_source.py"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    folder = tmp_path_factory.mktemp("site-packages")
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(folder)
    return folder


def test_the_wheel_holds_the_whole_package_and_nothing_else(unpacked):
    def files(root):
        found = (root / "seafec").rglob("*")
        return {path.relative_to(root) for path in found if path.is_file() and "__pycache__" not in path.parts}

    assert files(unpacked) == files(ROOT)
    top_level = {path.name for path in unpacked.iterdir() if path.suffix != ".dist-info"}
    assert top_level == {"seafec", "_install_seafec_from_source.py"}


def test_a_yolo_checkpoint_opens_by_itself(unpacked, tmp_path):
    save = f"YOLO({str(ROOT / 'tests/stored/yolo-1.pt')!r}).save('new.pt')"
    check = f"assert sys.modules['_install_seafec_from_source'].__file__.startswith({str(unpacked)!r})"
    environment = os.environ | {"PYTHONPATH": str(unpacked), "YOLO_CONFIG_DIR": str(tmp_path)}
    for step in save, f"YOLO('new.pt'); {check}":
        command = [sys.executable, "-c", f"import sys; from ultralytics import YOLO; {step}"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)


def test_the_core_works_alone_and_each_missing_extra_is_named(unpacked, tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, str(unpacked)]
    messages = json.loads(subprocess.check_output(command, cwd=tmp_path))
    extras = {"export_onnx": "export", "predict_tiled": "export", "segment": "geo", "yolo": "ultralytics"}
    for use, extra in (extras | {"ultralytics": "ultralytics", "mmseg": "mmseg", "classify": "geo"}).items():
        assert f'pip install ".[{extra}]"' in messages[use]
