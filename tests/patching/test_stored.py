"""Files in every released format open whole, and give the outputs that they gave."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import seafec

STORED = Path(__file__).parent.parent / "stored"


def stock():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.Conv2d(6, 6, 3, 2, 1, bias=False), nn.Conv2d(6, 4, 3, 1, 2, 2, 2), nn.Conv2d(4, 2, 3)
    )


def patched():
    model = stock()
    seafec.patch(model, targets="0", alpha=0.6)
    seafec.patch(model, targets="1", weights="reset", scales=(2, 3), pooling="grid")
    seafec.patch(model, "scarf", "2")
    seafec.patch(model, "mefe", "3", "reset", scales=(1, 4))
    return model


def from_state_dict():
    model = patched()
    model.load_state_dict(torch.load(STORED / "layers-1-state.pt"))
    return model


def from_pickle():
    needed = [nn.Sequential, set, *((getattr(seafec, name), f"seafec.{name}") for name in ("SEAFEC", "SCARF", "MEFE"))]
    allowed = torch.serialization.get_safe_globals()
    # On leaving, torch forgets what it was given, even if an adapter had allowed it for good.
    with torch.serialization.safe_globals([kind for kind in needed if kind not in allowed]):
        return torch.load(STORED / "layers-1-pickle.pt", weights_only=True)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "open_file", [from_state_dict, from_pickle, lambda: seafec.load(stock(), STORED / "layers-1.safetensors")]
)
def test_format_1(open_file, backend):
    model, expected = open_file(), load_file(STORED / "layers-1-outputs.safetensors")
    with seafec.backend(backend):
        torch.testing.assert_close(model.eval()(expected["input"]), expected["evaluation"])
        torch.testing.assert_close(model.train()(expected["input"]), expected["training"])
