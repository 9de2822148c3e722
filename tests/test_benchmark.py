import subprocess
import sys
from pathlib import Path

import pandas as pd


def test_quick_mode_checks_every_contender_and_writes_the_report(tmp_path):
    # In a process of its own, as `make bench` runs it: it changes the thread count and the warning filters.
    command = [sys.executable, "-m", "benchmarks", "--quick", "--seed", "1", "--threads", "1", "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    rows = pd.read_csv(tmp_path / "benchmark.csv")
    assert {"SEAFEC", "ResNet-18", "YOLO11n", "DeepLabV3", "MSEA-Net", "exported MobileNetV3", "start-up"} <= set(
        rows.group
    )
    assert {"Conv2d", "DeformConv2d", "eager", "reference", "ONNX Runtime", "OpenVINO", "seafec"} <= set(rows.contender)
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")
