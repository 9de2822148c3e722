import atexit
import importlib
import os
import shutil
import tempfile
from pathlib import Path

import matplotlib
import pytest
from PIL import Image

# Ultralytics reads this once, on import. With a font there, it does not go looking for one online.
CONFIG = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, CONFIG, ignore_errors=True)
os.environ["YOLO_CONFIG_DIR"] = str(CONFIG)
for folder in (CONFIG, CONFIG / "Ultralytics"):
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), folder / "Arial.ttf")

# Importing Ultralytics replaces Pillow's `open` for the whole process. Only these tests should meet that.
plain_open = Image.open
importlib.import_module("detection.trainer").keep_threads()
ULTRALYTICS_OPEN, Image.open = Image.open, plain_open
# Even offline, some releases ask GitHub about a .pt file that is missing.
importlib.import_module("ultralytics.utils.downloads").get_github_assets = lambda *_, **__: ("", [])


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from tests.ultralytics_adapter.tiny import write_dataset

    return write_dataset(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="session")
def stock_pt(data, tmp_path_factory):
    """A small stock detector that has learned to find the squares."""
    from ultralytics import YOLO

    from tests.ultralytics_adapter.tiny import table, train, write_yaml

    folder = tmp_path_factory.mktemp("stock")
    model = YOLO(write_yaml(folder / "tiny.yaml", table()))
    train(model, data, folder, epochs=24, lr0=5e-3, val=False)
    return model.trainer.last


@pytest.fixture
def warnings_logged(monkeypatch):
    from ultralytics.utils import LOGGER

    messages = []
    monkeypatch.setattr(LOGGER, "warning", lambda message, *_, **__: messages.append(message))
    return messages


@pytest.fixture(autouse=True)
def as_a_user_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "open", ULTRALYTICS_OPEN)
