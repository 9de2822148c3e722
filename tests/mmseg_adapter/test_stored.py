"""A checkpoint that the runner wrote, on synthetic photos. Every later release must open it whole."""

from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.runner import CheckpointLoader
from mmseg.apis import init_model
from safetensors.torch import load_file

from seafec.integrations.mmseg import build_runner

STORED = Path(__file__).parents[1] / "stored"
CHECKPOINT = str(STORED / "mmseg-1.pth")


@pytest.fixture
def config():
    return Config.fromstring(CheckpointLoader.load_checkpoint(CHECKPOINT)["meta"]["cfg"], ".py")


def test_it_gives_the_stored_outputs(config):
    model, stored = init_model(config, CHECKPOINT, device="cpu"), load_file(STORED / "mmseg-1-outputs.safetensors")
    assert model.state_dict().keys() == CheckpointLoader.load_checkpoint(CHECKPOINT)["state_dict"].keys()
    torch.testing.assert_close(model(stored["image"].float()), stored["logits"], rtol=1e-4, atol=1e-4)


def test_it_resumes(config, field, tmp_path):
    config.merge_from_dict({f"{part}_dataloader.dataset.data_root": str(field) for part in ("train", "val")})
    config.update(load_from=CHECKPOINT, resume=True, work_dir=str(tmp_path))
    config.train_cfg.max_epochs = 4
    config.default_hooks.checkpoint = None
    runner = build_runner(config)
    runner.train()
    assert (runner.epoch, runner.iter) == (4, 8)
    for parameter, state in runner.optim_wrapper.optimizer.state.items():
        assert state["momentum_buffer"].shape == parameter.shape
