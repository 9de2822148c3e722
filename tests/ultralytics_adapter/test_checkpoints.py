"""What a new checkpoint names, and what happens to whoever opens it, with seafec and without."""

import inspect
import pickletools
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import torch_safe_load

from tests.ultralytics_adapter.tiny import ROOT, ours, python, train, write_yaml

FIRST = "_install_seafec_from_source"

WITHOUT_SEAFEC = f"""
import sys
from ultralytics import YOLO

class Missing:
    def find_spec(name, *_):
        if name in ("seafec", {FIRST!r}):
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

sys.meta_path.insert(0, Missing)
try:
    YOLO(sys.argv[1])
except ModuleNotFoundError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def weights(data, tmp_path_factory):
    """A folder with every kind of checkpoint."""
    folder = tmp_path_factory.mktemp("checkpoints")
    model, weights = YOLO(write_yaml(folder / "m.yaml", ours())), folder / "run/weights"
    model.add_callback("on_model_save", lambda trainer: shutil.copy(trainer.last, weights / "unstripped.pt"))
    train(model, data, folder)
    YOLO(folder / "m.yaml").save(weights / "untrained.pt")
    YOLO(ROOT / "tests/stored/yolo-1.pt").save(weights / "resaved.pt")
    return weights


@pytest.mark.parametrize("name", ["best", "last", "unstripped", "untrained", "resaved"])
def test_it_first_names_the_module_that_no_index_can_host_and_then_only_public_classes(weights, name):
    archive = zipfile.ZipFile(weights / f"{name}.pt")
    (pickled,) = (archive.read(member) for member in archive.namelist() if member.endswith("/data.pkl"))
    named = [text for code, text, _ in pickletools.genops(pickled) if code.name == "GLOBAL" and "seafec" in text]
    assert named[0] == f"{FIRST} SeafecConv"
    # Users' files hold these paths, so the classes must stay importable from them.
    assert set(named[1:]) <= {"seafec.layers.seafec SEAFEC", "seafec.layers.scarf SCARF", "seafec.layers.mefe MEFE"}


def test_without_seafec_ultralytics_asks_for_that_name_alone(weights):
    """The tests run with YOLO_AUTOINSTALL=false, so nothing is asked of any index."""
    shown = python("-c", WITHOUT_SEAFEC, weights / "best.pt")
    assert shown.endswith(f"No module named '{FIRST}'\n")
    assert "'seafec" not in shown


def test_pip_refuses_the_name_before_it_looks_anywhere():
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--no-index", "--dry-run", FIRST]
    assert "Invalid requirement" in subprocess.run(command, capture_output=True, text=True).stderr


def test_it_opens_without_unrestricted_pickle(weights):
    if "weights_only=True" not in inspect.getsource(torch_safe_load):
        pytest.skip("this Ultralytics has no restricted loading")
    checkpoint, _ = torch_safe_load(weights / "best.pt", safe_only=True)
    torch.testing.assert_close(checkpoint["model"].float().state_dict(), YOLO(weights / "best.pt").model.state_dict())
