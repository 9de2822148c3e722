import pandas as pd

from benchmarks.__main__ import main


def test_quick_mode_checks_every_contender_and_writes_the_report(tmp_path):
    main(["--quick", "--seed", "1", "--threads", "1", "--out", str(tmp_path)])
    rows = pd.read_csv(tmp_path / "benchmark.csv")
    assert {"SEAFEC", "ResNet-18", "YOLO11n", "DeepLabV3", "MSEA-Net", "start-up"} <= set(rows.group)
    assert {"Conv2d", "DeformConv2d", "eager", "ONNX Runtime", "OpenVINO", "seafec"} <= set(rows.contender)
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")
