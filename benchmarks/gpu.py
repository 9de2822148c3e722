"""The Triton backend's counts on any machine, and its times on a GPU: `python -m benchmarks.gpu`, from the root."""

import argparse
import copy
import csv
import statistics
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
import torchvision
import triton
from torch import Tensor, nn

import seafec
from benchmarks.counts import Counter
from benchmarks.suite.race import OURS, Race, Row, Settings, training_step
from seafec.check.parity import randomized
from seafec.check.timing import gradients, inference, median_seconds
from seafec.check.trial import Case
from seafec.ops import layer as fused_op
from tests.gpu.ahead_of_time import compiling_for
from tests.twins import literal_twin

COUNTED = [(64, 64, 56, 56), (64, 256, 14, 14), (8, 64, 256, 256)]
TIMED = [
    Case((64, 64, 56, 56), 64, {}),
    Case((64, 128, 28, 28), 256, {"stride": 2}),
    Case((64, 512, 7, 7), 512, {}),
    Case((16, 32, 80, 80), 32, {"scales": (3, 7, 11)}),
    Case((8, 512, 64, 64), 256, {"dilation": 12}),
    Case((12, 88, 45, 61), 120, {}),
    Case((1, 64, 56, 56), 64, {}),
]


class Counts(NamedTuple):
    """Of a forward and a backward pass. Bytes are in inputs."""

    launches: int
    moved: float
    peak: float
    saved: float


def without_autocast_on_meta() -> Any:
    """torch raises when asked whether autocast is on there."""
    return patch("seafec.ops.describe.compute_dtype", lambda x: x.dtype)


def kernel_bytes(name: str, arguments: dict[str, Any]) -> float:
    """As `Counter` does for an op, take a launch to move each tensor once, but for the shares that are given here."""
    shares: dict[str, float] = {"feature_grads": 2}
    if "norm_start" in arguments or name == "map_moments":  # in a pooled map, each scale's rows hold its own channels
        own = 1 - (len(arguments["SCALES"]) - 1) * arguments["each"] / arguments["pitch"]
        pooled = arguments.get("POOLED") or name == "spread_gradients"
        shares |= dict.fromkeys(["context", "source", "reduced", "upstream"] if pooled else ["context"], own)
        if name == "upsample_gradient" or (pooled and name != "norm_gradient"):
            shares["target"] = own
        shares["partial"] = {"edge_gradients": 9 / 11, "upsample_gradient": 2 / 11}.get(name, 1)
    if arguments.get("columns") is not None:  # a slice
        images = len(arguments["x"]) // (arguments["height"] * arguments["width"])
        part = len(arguments["columns"]) / (images * arguments["out_height"] * arguments["out_width"])
        shares |= {"x": part, "strips": part, "partial": part, "columns": 2 if name == "tap_gradients" else 1}
    elif name == "tap_gradients":  # it adds to the slope's and the filters' rows
        shares["partial"] = 2 * (1 + arguments["taps"] ** 2) / arguments["partial"].shape[1]
    return sum(value.nbytes * shares.get(key, 1) for key, value in arguments.items() if isinstance(value, Tensor))


def count_step(shape: tuple[int, ...], dtype: torch.dtype, kept: bool, channels_last: bool) -> Counts:
    """On the meta device, with float32 weights. The peak includes the input, the weights and their gradients."""
    case = Case(shape, shape[1], {}, dtype, kept, channels_last)
    layer, x = case.layer(torch.device("meta")), case.arranged(torch.empty(shape, device="meta")).requires_grad_()
    upstream, counter = torch.empty_like(x), Counter([x, *layer.parameters()])

    def count(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(**arguments: Any) -> None:
            counter.calls += 1
            counter.moved += round(kernel_bytes(kernel.__name__, arguments))

        return launch

    with patch.object(triton.KernelInterface, "__getitem__", count), without_autocast_on_meta(), counter:
        before, y = counter.live, fused_op.run("triton", layer, x)
        saved = counter.live - before - y.nbytes
        torch.autograd.grad(y, [x, *layer.parameters()], upstream)
    updates = 2  # of the running statistics, which return nothing for the counter to see
    return Counts(counter.calls + updates, *(size / x.nbytes for size in (counter.moved, counter.peak, saved)))


def count_rows() -> Iterator[Row]:
    for shape, dtype, kept, last in product(COUNTED, (torch.float32, torch.float16), (True, False), (True, False)):
        case = Case(shape, shape[1], {}, dtype, kept, last)
        for name, value in count_step(shape, dtype, kept, last)._asdict().items():
            yield Row("counts", str(case), _weights(case), name, 1, OURS, value, "" if name == "launches" else "inputs")


def python_row() -> Row:
    """The host's part of a step, on a tiny input with no launch made: all but the driver's own calls."""
    case = Case((2, 8, 4, 4), 8, {}, kept=True)
    layer, x = case.layer(torch.device("cpu")), torch.zeros(case.shape, requires_grad=True)
    inputs = [x, *layer.parameters()]
    runs = {OURS: lambda: torch.autograd.grad(fused_op.run("triton", layer, x), inputs, x)}
    with compiling_for(80):
        runs[OURS]()
        return Row("Python", str(case), "kept", "training", 1, OURS, 1e3 * median_seconds(runs, 1.0)[OURS], "ms")


def layer_rows(case: Case, settings: Settings) -> Iterator[Row]:
    ours, x = case.layer(torch.device("cuda")), case.arranged(torch.randn(case.shape, device="cuda"))
    conv = nn.Conv2d(case.shape[1], case.outputs, **ours.geometry._asdict(), bias=False).cuda()
    upstream = case.arranged(torch.randn_like(conv(x.float())))
    for mode in ("inference", "training"):
        torch.compiler.reset()
        ours = copy.deepcopy(ours).train(mode == "training")
        modules: dict[str, Any] = {OURS: ours, "eager": literal_twin(ours), "Conv2d": conv}
        modules["compiled"] = torch.compile(literal_twin(ours), dynamic=False)
        autocast = torch.autocast("cuda", case.autocast, enabled=case.autocast is not None)
        runs = {
            name: gradients(module, x, upstream, case.autocast)
            if ours.training
            else inference(autocast(module.__call__), x)
            for name, module in modules.items()
        }
        yield from Race("SEAFEC", str(case), _weights(case), mode, runs, "cuda", 0.05).run(settings)


def resnet_rows(batch: int, dtype: torch.dtype, settings: Settings) -> Iterator[Row]:
    """An SGD step's time, and its peak memory with the model and the batch. Half precision runs channels-last."""
    case = Case((batch, 3, 224, 224), 1000, {}, dtype, channels_last=dtype != torch.float32)
    images, labels = case.arranged(torch.randn(case.shape, device="cuda")), torch.randint(1000, (batch,), device="cuda")
    autocast = torch.autocast("cuda", case.autocast, enabled=case.autocast is not None)
    torch.mm(images[0, 0], images[0, 0])  # cuBLAS keeps a workspace, which no model should be charged for
    for weights in ("keep", "reset"):
        runs, labelled = {}, ("ResNet-18", f"batch {batch}, {dtype}", weights, "training")
        for name in ("stock", OURS):
            before, model = torch.cuda.memory_allocated() - images.nbytes, torchvision.models.resnet18()
            torch.cuda.reset_peak_memory_stats()
            if name == OURS:
                seafec.patch(model, weights=weights)
            layout = torch.channels_last if case.channels_last else torch.contiguous_format
            model = randomized(model).to("cuda", memory_format=layout)
            runs[name] = training_step(model, autocast(lambda model: F.cross_entropy(model(images), labels)))
            runs[name](), runs[name]()
            yield Row(*labelled, 1, name, (torch.cuda.max_memory_allocated() - before) / 2**20, "MiB")
        yield from Race(*labelled, runs, "cuda").run(settings)


def timed_rows() -> Iterator[Row]:
    settings = Settings(seed=0, quick=False, seconds=1.0)
    half = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    with seafec.backend("triton"):
        for case, dtype, kept in product(TIMED, (torch.float32, half), (True, False)):
            yield from layer_rows(case._replace(dtype=dtype, kept=kept), settings)
        for dtype in (torch.float32, half):
            yield from resnet_rows(64, dtype, settings)


def report(rows: list[Row]) -> None:
    lines: dict[tuple[str, ...], dict[str, float]] = {}
    for row in rows:
        counted = row.group == "counts"
        key: tuple[str, ...] = (
            (row.group, row.case) if counted else (row.group, row.case, row.weights, row.mode, row.unit)
        )
        lines.setdefault(key, {})[row.mode if counted else row.contender] = row.value
    for key, values in lines.items():
        print(*key, ", ".join(f"{name} {value:.4g}" for name, value in values.items()), sep=" | ")
    for mode in ("inference", "training"):
        races = [times for key, times in lines.items() if key[0] == "SEAFEC" and key[3] == mode]
        if ratios := [min(times["eager"], times["compiled"]) / times[OURS] for times in races]:
            print(
                f"{mode}: {statistics.geometric_mean(ratios):.2f}x the faster literal layer, least {min(ratios):.2f}x"
            )


def _weights(case: Case) -> str:
    return "kept" if case.kept else "reset"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.csv"))
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter divides the work differently")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU, so nothing is raced"
    print(f"{card}. torch {torch.__version__}, Triton {triton.__version__}", flush=True)
    torch.manual_seed(0)
    rows = [*count_rows(), *(timed_rows() if torch.cuda.is_available() else ())]
    rows.append(python_row())  # last, since it takes the place of Triton's driver
    report(rows)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", newline="") as file:
        csv.writer(file).writerows([Row._fields, *rows])


if __name__ == "__main__":
    main()
