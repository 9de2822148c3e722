"""Peak memory and time of `seafec segment` on synthetic mosaics. Needs Linux or macOS.

    python benchmarks/deploy/mosaic.py --sides 7500 15000 30000

Without --model it runs one 1x1 convolution, so that all but the network is measured. Time is the process's
processor time on one thread. The first row, one tile, is the cost of starting, and is taken off the last column.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

BLOCK = 512
SPRAY = ["--spray", "weed", "--cell", "0.25", "--buffer", "0.05", "--min-patch", "0.05"]


def write_model(path: Path, scale: float) -> None:
    import torch

    from seafec.deploy import SegmenterInfo, export_onnx

    torch.manual_seed(0)
    colours = [(0, 0, 0), (0, 255, 0), (255, 0, 0)]
    info = SegmenterInfo(["soil", "crop", "weed"], colours, [128] * 3, [32] * 3, 256, scale, resolution=0.01)
    export_onnx(torch.nn.Conv2d(3, 3, 1), torch.randn(1, 3, 64, 64), path, info=info)


def write_mosaic(path: Path, side: int, filled: float, photo: Path | None) -> None:
    """One patch repeated. Only a band along the diagonal, about `filled` of the area, holds data."""
    import numpy as np
    import rasterio
    import rasterio.shutil
    from PIL import Image

    blobs = np.random.default_rng(0).integers(32, 224, (24, 24, 3), np.uint8)
    source = Image.open(photo).convert("RGB").crop((0, 0, BLOCK, BLOCK)) if photo else Image.fromarray(blobs)
    patch = np.array(source.resize((BLOCK, BLOCK))).transpose(2, 0, 1).copy()
    tiff, centimetres = path.with_suffix(".tif"), rasterio.Affine(0.01, 0, 500_000, 0, -0.01, 5_000_000)
    with rasterio.open(
        tiff, "w", "GTiff", side, side, 3, "EPSG:32632", centimetres, "uint8",
        nodata=0, tiled=True, blockxsize=BLOCK, blockysize=BLOCK, compress="jpeg", photometric="ycbcr", sparse_ok=True,
    ) as dataset:  # fmt: skip
        for (row, column), window in dataset.block_windows(1):
            if abs(row - column) * BLOCK <= side * (1 - (1 - filled) ** 0.5):
                dataset.write(patch[:, : window.height, : window.width], window=window)
    if path != tiff:
        rasterio.shutil.copy(tiff, path, **({"zlevel": 1} if path.suffix == ".png" else {}))


def measure(model: Path, image: Path, out: Path, flags: list[str]) -> tuple[float, float]:
    """Seconds and megabytes."""
    command = [sys.executable, "-m", "seafec.cli", "segment", str(model), str(image), "--out", str(out), "--quiet"]
    process = subprocess.Popen(command + flags, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("seafec segment failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sides", type=int, nargs="+", default=[7500, 15000, 30000])
    parser.add_argument("--model", type=Path, help="an ONNX file for 8-bit RGB, from examples/segment.py")
    parser.add_argument("--scale", type=float, default=1.0, help="the stand-in model's scale")
    parser.add_argument("--photo", type=Path, help="repeat a corner of this, in place of random blobs")
    parser.add_argument("--filled", type=float, default=1.0, help="the share of the area that holds data")
    parser.add_argument("--format", choices=["tif", "jpg", "png"], default="tif")
    parser.add_argument("--spray", action="store_true", help=f"also write a spray map: {' '.join(SPRAY)}")
    args = parser.parse_args()

    # A child's peak memory starts from its parent's, so this process stays small and leaves the work to another.
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, get_context("spawn")) as worker:
        folder = Path(name)
        model, image = args.model or folder / "model.onnx", folder / f"mosaic.{args.format}"
        if not args.model:
            worker.submit(write_model, model, args.scale).result()
        print("| Side | Peak MB | Seconds | ms a megapixel |\n|---|---|---|---|")
        startup = None
        for side in (64, *args.sides):
            worker.submit(write_mosaic, image, side, args.filled, args.photo).result()
            seconds, megabytes = measure(model, image, folder / str(side), SPRAY * args.spray)
            rate = f"{(seconds - startup) / side**2 * 1e9:.1f}" if startup else ""
            startup = startup or seconds
            print(f"| {side:,} | {megabytes:,.0f} | {seconds:.1f} | {rate} |", flush=True)


if __name__ == "__main__":
    main()
