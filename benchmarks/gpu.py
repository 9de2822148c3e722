"""Time the layers and the models on a GPU: `python -m benchmarks.gpu`, from the repository's root.

Compiling the literal layers takes most of the time, so several processes prepare the cases at once. They then take
turns to measure, while the others sleep.
"""

import argparse
import copy
import csv
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
import triton
from torch import Tensor, nn

import seafec
from tests import literal
from tests.twins import literal_twin, randomized

#: Input shape, output channels and further arguments.
SHAPES: dict[str, tuple[tuple[int, ...], int, dict[str, Any]]] = {
    "ResNet stage 1": ((64, 64, 56, 56), 64, {}),
    "ResNet stage 3": ((64, 128, 28, 28), 256, {"stride": 2}),
    "ResNet stage 4": ((64, 512, 7, 7), 512, {}),
    "YOLO block": ((16, 32, 80, 80), 32, {"scales": (3, 7, 11)}),
    "ASPP": ((8, 512, 64, 64), 256, {"dilation": 12}),
    "untuned": ((12, 88, 45, 61), 120, {}),
    "batch 1": ((1, 64, 56, 56), 64, {}),
}
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
ROUNDS, ROUND_SECONDS = 5, 0.012

Row = dict[str, Any]
#: A row's labels, and the contenders to time for it.
Race = tuple[Row, dict[str, Callable[[], Any]]]


def autocast(dtype: str) -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16, enabled=dtype == "bf16")


def infer(module: Callable[[Tensor], Tensor], x: Tensor, dtype: str) -> Tensor:
    with torch.no_grad(), autocast(dtype):
        return module(x)


def differentiate(module: nn.Module, inputs: list[Tensor], upstream: Tensor, dtype: str) -> Tensor:
    with autocast(dtype):
        y = module(inputs[0])
    torch.autograd.grad(y, inputs, upstream)
    return y


def check_equal(contenders: dict[str, Callable[[], Tensor]], dtype: str) -> None:
    outputs = {name: run().float() for name, run in contenders.items()}
    for name in outputs.keys() - {"conv"}:
        error = (outputs[name] - outputs["eager"]).norm() / outputs["eager"].norm()
        if not error < (0.05 if dtype == "bf16" else 0.01):
            raise RuntimeError(f"{name} differs from the eager literal form by {error:.2g}")


def layer_races(name: str, dtype: str, norm: bool) -> list[Race]:
    shape, outputs, arguments = SHAPES[name]
    ours = randomized(seafec.SEAFEC(shape[1], outputs, norm=norm, **arguments)).cuda()
    conv = nn.Conv2d(shape[1], outputs, 3, ours.stride, ours.padding, ours.dilation, bias=False).cuda()
    x = torch.randn(shape, device="cuda", dtype=DTYPES[dtype], requires_grad=True)
    upstream = torch.randn_like(infer(conv, x, dtype))
    races = []
    for mode in ("inference", "training"):
        ours = copy.deepcopy(ours).train(mode == "training")
        compiled: Any = torch.compile(literal_twin(ours), dynamic=False, options={"compile_threads": 1})
        modules = {"ours": ours, "eager": literal_twin(ours), "compiled": compiled, "conv": conv}
        contenders: dict[str, Callable[[], Tensor]] = {
            key: partial(infer, module, x, dtype)
            if mode == "inference"
            else partial(differentiate, module, [x, *module.parameters()], upstream, dtype)
            for key, module in modules.items()
        }
        check_equal(contenders, dtype)
        races.append(({"table": "SEAFEC", "case": name, "dtype": dtype, "norm": norm, "mode": mode}, contenders))
    return races


def resnet_step(weights: str | None, batch: int, dtype: str) -> tuple[Callable[[], None], float]:
    """An SGD step, and its peak memory in MiB, with the model and the batch. bf16 runs channels-last."""
    before, layout = torch.cuda.memory_allocated(), torch.channels_last if dtype == "bf16" else torch.contiguous_format
    torch.cuda.reset_peak_memory_stats()
    model = torchvision.models.resnet18()
    if weights:
        seafec.patch(model, weights=weights)
    model = randomized(model).to("cuda", memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    images = torch.randn(batch, 3, 224, 224, device="cuda").contiguous(memory_format=layout)
    labels = torch.randint(1000, (batch,), device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        with autocast(dtype):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    for _ in range(3):
        step()
    return step, (torch.cuda.max_memory_allocated() - before) / 2**20


def resnet_races(batch: int, dtype: str, norm: bool) -> list[Race]:
    resnet_step(None, 2, dtype)  # cuBLAS keeps a workspace, which neither model should be charged for
    stock, stock_peak = resnet_step(None, batch, dtype)
    ours, peak = resnet_step("reset" if norm else "keep", batch, dtype)
    labels = {"table": "ResNet-18", "case": f"batch {batch}", "dtype": dtype, "norm": norm, "mode": "training"}
    return [({**labels, "ours_mib": round(peak), "stock_mib": round(stock_peak)}, {"ours": ours, "stock": stock})]


def msea_races(batch: int, dtype: str) -> list[Race]:
    ours, twin = seafec.MSEANet(2).cuda().eval(), literal.MSEANet(2).cuda().eval()
    twin.load_state_dict(ours.state_dict())
    x = torch.randn(batch, 3, 256, 256, device="cuda")
    contenders: dict[str, Callable[[], Tensor]] = {
        "ours": partial(infer, ours, x, dtype),
        "eager": partial(infer, twin, x, dtype),
    }
    check_equal(contenders, dtype)
    return [({"table": "MSEA-Net", "case": f"batch {batch}", "dtype": dtype, "mode": "inference"}, contenders)]


def milliseconds(run: Callable[[], Any], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def measure(race: Race) -> Row:
    """Median times over interleaved rounds, by the host's clock, so that Python and launches count."""
    row, contenders = race
    warm = {name: min(milliseconds(run, 1) for _ in range(3)) for name, run in contenders.items()}
    calls = {name: max(round(ROUND_SECONDS * 1e3 / each), 3) for name, each in warm.items()}
    rounds = [{name: milliseconds(run, calls[name]) for name, run in contenders.items()} for _ in range(ROUNDS)]
    torch.cuda.empty_cache()
    return row | {f"{name}_ms": round(statistics.median(times[name] for times in rounds), 4) for name in contenders}


def work(cases: Sequence[Callable[[], list[Race]]], ready: Any, turn: Any) -> list[Row]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    races = []
    with seafec.backend("triton"), torch._dynamo.config.patch(cache_size_limit=256):
        try:
            for case in cases:
                races += case()
                torch.cuda.empty_cache()
        finally:
            ready.wait()
        with turn:
            return [measure(race) for race in races]


def report(rows: list[Row]) -> None:
    ratios: dict[tuple[Any, ...], list[float]] = {}
    for row in rows:
        if row["table"] == "ResNet-18":
            slower, larger = row["ours_ms"] / row["stock_ms"], row["ours_mib"] / row["stock_mib"]
            verdict = f"{slower:.2f}x stock's time, {larger:.2f}x its memory"
        else:
            ratio = min(row["eager_ms"], row.get("compiled_ms", math.inf)) / row["ours_ms"]
            verdict = f"{ratio:.2f}x faster"
            ratios.setdefault((row["table"], row["mode"], row["dtype"], f"norm={row.get('norm')}"), []).append(ratio)
        print(*(f"{key}={value}" if "_" in key or key == "norm" else value for key, value in row.items()), verdict)
    for key, values in ratios.items():
        if key[0] == "SEAFEC":
            print(*key, f"geometric mean {statistics.geometric_mean(values):.2f}x, least {min(values):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, help="processes (default: as many as the cores and the GPU's memory allow)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.csv"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    device = torch.cuda.get_device_properties(0)
    print(f"{device.name}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)

    structures = [(dtype, norm) for dtype in DTYPES for norm in (True, False)]
    cases = [partial(layer_races, name, *structure) for name in SHAPES for structure in structures]
    cases += [partial(resnet_races, batch, *structure) for batch in (64, 256) for structure in structures]
    cases += [partial(msea_races, batch, dtype) for batch in (1, 64) for dtype in DTYPES]
    jobs = args.jobs or max(min(os.cpu_count() or 1, device.total_memory // 2**33, len(cases)), 1)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        shares = [cases[index::jobs] for index in range(jobs)]
        results = pool.map(partial(work, ready=manager.Barrier(jobs), turn=manager.Lock()), shares)
        rows = sorted(
            (row for share in results for row in share),
            key=lambda row: [str(row.get(key)) for key in ("table", "mode", "dtype", "norm", "case")],
        )
    report(rows)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
