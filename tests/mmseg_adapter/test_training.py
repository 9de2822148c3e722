import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model

from seafec.integrations.mmseg import build_runner
from seafec.integrations.mmseg.__main__ import main
from tests.mmseg_adapter import tiny


@pytest.mark.parametrize("recipe", ["deeplabv3_seafec", "msea_net"])
def test_train_resume_test_and_infer(field, tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    path, work = tiny.write_config(tmp_path, field, recipe), tmp_path / "work"
    first = Runner.from_cfg(Config.fromfile(path)).train().state_dict()

    config = Config.fromfile(path)
    config.resume = True
    runner = Runner.from_cfg(config)
    resumed = runner.train()  # nothing is left to do, so this is the checkpoint
    assert runner.epoch == 1
    torch.testing.assert_close(resumed.state_dict(), first, rtol=0, atol=0)

    main(["train", str(path), "--resume", "--cfg-options", "train_cfg.max_epochs=2"])
    checkpoint = str(work / "epoch_2.pth")
    assert not (work / "epoch_1.pth").exists()

    # From here on, the config that MMEngine saved.
    config = Config.fromfile(work / "mine.py")
    config.load_from, config.resume = checkpoint, False
    runner = build_runner(config)
    assert 0 <= runner.test()["mIoU"] <= 100
    assert runner.test_dataloader.dataset.metainfo["classes"] == ("soil", "weed", "crop")

    model = init_model(str(work / "mine.py"), checkpoint, device="cpu")
    assert model.dataset_meta["classes"] == ("soil", "weed", "crop")
    logits = inference_model(model, str(field / "images/test/test0.png")).seg_logits.data
    with torch.no_grad():
        expected = runner.model.test_step(next(iter(runner.test_dataloader)))[0].seg_logits.data
    assert logits.shape == (3, 70, 90)
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.decode_head.num_classes=2", "num_classes is 2, but the data has 3"),
        ("train_dataloader.batch_size=8", "smaller than one batch"),
        ("train_dataloader.dataset.data_root=nowhere", "is not a folder"),
    ],
)
def test_the_command_explains_a_wrong_setting(field, tmp_path, option, message):
    with pytest.raises(SystemExit, match=message):
        main(["train", str(tiny.write_config(tmp_path, field, "deeplabv3_seafec")), "--cfg-options", option])


def test_spawned_workers_can_load(field, tmp_path):
    loader = Config.fromfile(tiny.write_config(tmp_path, field, "deeplabv3_seafec")).train_dataloader
    loader.update(num_workers=1, multiprocessing_context="spawn")
    assert [len(batch["inputs"]) for batch in Runner.build_dataloader(loader)] == [2, 2]


RANK = """
import os, sys, torch
from seafec.integrations.mmseg import build_runner
from mmengine.config import Config
runner = build_runner(Config.fromfile(sys.argv[1]))
model = runner.train().module
torch.save((runner.iter, dict(model.named_parameters())), f"rank{os.environ['RANK']}.pth")
torch.distributed.destroy_process_group()
"""


def test_two_cpu_processes_train_one_model(field, tmp_path):
    config = tiny.write_config(tmp_path, field, "deeplabv3_seafec")
    config.write_text(config.read_text() + "train_cfg = dict(max_epochs=2)\n")
    (tmp_path / "rank.py").write_text(RANK)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [*launch, "--nproc-per-node=2", "rank.py", str(config)]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=600)
    (steps, first), (_, second) = (torch.load(tmp_path / f"rank{rank}.pth") for rank in (0, 1))
    assert steps == 2  # four photos, in one batch of two for each process
    assert first["decode_head.aspp_modules.1.conv.mefe.fuse.weight"].any()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
