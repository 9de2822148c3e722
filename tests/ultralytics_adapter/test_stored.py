"""A checkpoint from Ultralytics 8.3.253, with random weights in every kind of layer. Never write it again."""

import inspect

import pytest
import torch
from safetensors.torch import load_file
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel, torch_safe_load

from tests.ultralytics_adapter.tiny import ROOT, python

CHECKPOINT = ROOT / "tests" / "stored" / "yolo-1.pt"


@torch.no_grad()
def assert_stored_outputs(network):
    stored = load_file(CHECKPOINT.with_name("yolo-1-outputs.safetensors"))
    x = stored.pop("input").float()
    found = {"boxes": network.eval()(x)[0], "features": network.model[:5](x)}
    found["training_features"] = network.model[:5].train()(x)
    torch.testing.assert_close(found, stored, atol=1e-4, rtol=1e-4)


def test_it_opens_and_computes_what_it_did():
    assert_stored_outputs(YOLO(CHECKPOINT).model)


def test_training_can_rebuild_it_from_its_yaml():
    stored = YOLO(CHECKPOINT).model
    rebuilt = DetectionModel(stored.yaml, verbose=False)
    rebuilt.load(stored)
    assert_stored_outputs(rebuilt)


def test_it_opens_in_a_process_that_never_imported_seafec():
    python("-c", f"from ultralytics import YOLO; YOLO({str(CHECKPOINT)!r})")


def test_it_opens_without_unrestricted_pickle():
    if "weights_only=True" not in inspect.getsource(torch_safe_load):
        pytest.skip("this Ultralytics has no restricted loading")
    assert_stored_outputs(torch_safe_load(CHECKPOINT, safe_only=True)[0]["model"].float())
