import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# These keep ONNX Runtime, OpenVINO and Ultralytics off the network.
os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def torchscript(monkeypatch):
    """torch 2.16 has these under private names only. Users of earlier releases still trace the layers."""
    from torch.jit._serialization import load, save
    from torch.jit._trace import trace

    for function in trace, save, load:
        monkeypatch.setattr(torch.jit, function.__name__, function, raising=False)


@pytest.fixture(scope="session")
def real_data():
    if "SEAFEC_DATA" not in os.environ:
        pytest.skip("SEAFEC_DATA does not name the folder of real datasets")
    return Path(os.environ["SEAFEC_DATA"])
