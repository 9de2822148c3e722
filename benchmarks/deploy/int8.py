"""Quantise a segmenter to int8 with ONNX Runtime's tools, and compare size, time and mIoU.

    python benchmarks/deploy/int8.py model.onnx --calibration photos/train --images photos/test --masks masks/test

The new file keeps the metadata, so `seafec segment` runs it as it does the first.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from labelled import load_labelled, load_photo, make_parser, miou
from onnxruntime import quantization
from torch import Tensor

from seafec.data.images import list_images
from seafec.deploy import OnnxModel, predict_tiled


class Tiles(quantization.CalibrationDataReader):
    """The tiles of some photos, exactly as the model gets them."""

    def __init__(self, model: OnnxModel, photos: list[Path]) -> None:
        self.feeds: list[dict[str, np.ndarray]] = []

        def record(tile: Tensor) -> list[Tensor]:
            self.feeds.append({model.input.name: tile.numpy()})
            return model(tile)

        for photo in photos:
            predict_tiled(record, load_photo(photo), overlap=0, batch_size=1, info=model.info)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self.feeds.pop() if self.feeds else None


def quantise(source: Path, target: Path, tiles: Tiles, operators: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        # Seven-bit weights, since x86 processors without VNNI overflow on eight.
        quantization.quantize_static(
            prepared, target, tiles, op_types_to_quantize=operators, per_channel=True, reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )  # fmt: skip


def milliseconds(models: list[OnnxModel], x: Tensor, rounds: int = 15) -> list[float]:
    """Median processor time of a call, with the models taking turns."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(rounds):
        for model, record in zip(models, times, strict=True):
            start = time.process_time()
            model(x)
            record.append(1000 * (time.process_time() - start))
    return [statistics.median(record[2:]) for record in times]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--calibration", type=Path, required=True, help="training photos, of which 16 are used")
    parser.add_argument("--operators", nargs="+", default=["Conv", "ConvTranspose"], help="the ones to quantise")
    parser.add_argument("--out", type=Path, help="the new file (default: MODEL-int8.onnx)")
    args = parser.parse_args()
    target = args.out or args.model.with_stem(f"{args.model.stem}-int8")
    if target.exists() and target.samefile(args.model):
        parser.error("--out would overwrite the model")
    torch.set_num_threads(1)
    original = OnnxModel(args.model, cpu=True)
    info = original.info
    assert info is not None
    photos, masks = load_labelled(args, info)
    calibration = list_images(args.calibration)
    quantise(args.model, target, Tiles(original, calibration[:: max(len(calibration) // 16, 1)][:16]), args.operators)

    models = [original, OnnxModel(target, cpu=True)]
    times = milliseconds(models, torch.randn(1, info.bands, info.tile, info.tile))
    print("| | MB | ms a tile | mIoU |\n|---|---|---|---|")
    for name, path, model, took in zip(("fp32", "int8"), (args.model, target), models, times, strict=True):
        score = miou([predict_tiled(model, photo) for photo in photos], masks, info)
        print(f"| {name} | {path.stat().st_size / 1e6:.1f} | {took:.1f} | {score:.1f} |")


if __name__ == "__main__":
    main()
