"""The Triton backend's counts on any machine, and its times on a GPU: `python -m benchmarks.gpu`, from the root."""

import argparse
import copy
import csv
import statistics
from collections.abc import Callable, Iterator
from itertools import chain, product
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
from benchmarks.suite.race import OURS, REFERENCE, Race, Row, Settings, training_step
from seafec.check.parity import randomized
from seafec.check.timing import gradients, inference, median_seconds
from seafec.check.trial import Case
from seafec.ops import layer as fused_op
from tests.gpu.ahead_of_time import compiling_for
from tests.twins import literal_model, literal_twin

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
#: torch.compile's modes. The second replays CUDA graphs, which is quicker on small inputs.
COMPILED = {"compiled": None, "compiled with graphs": "reduce-overhead"}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "deep-strides": {"targets": "deep-strides", "weights": "reset", "scales": (1, 2, 4)},
}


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
    shares: dict[str, float] = {"target": 2} if name == "edge_gradients" else {}
    if "norm" in arguments or name == "map_moments":  # in a pooled map, each scale's rows hold its own channels
        own = 1 / len(arguments["SCALES"])
        pooled = arguments.get("POOLED") or name == "spread_gradients"
        shares |= dict.fromkeys(["context", "source", "upstream"] if pooled else ["context"], own)
        if name == "upsample_gradient" or (pooled and name != "norm_gradient"):
            shares["target"] = own
        shares["partial"] = {"edge_gradients": 9 / 11, "upsample_gradient": 2 / 11}.get(name, 1)
    if arguments.get("columns") is not None:  # a slice
        images = len(arguments["x"]) // (arguments["height"] * arguments["width"])
        part = len(arguments["columns"]) / (images * arguments["out_height"] * arguments["out_width"])
        shares |= {"x": part, "strips": part, "partial": part, "columns": 2 if name == "tap_gradients" else 1}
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


def settings_of(case: Case) -> list[Case]:
    """As most models are trained: in float32 as they come, or channels-last under autocast."""
    return [case._replace(kept=True), case._replace(dtype=_half(), channels_last=True)]


def layer_races(case: Case) -> Iterator[Race]:
    ours, x = case.layer(torch.device("cuda")), case.arranged(torch.randn(case.shape, device="cuda"))
    conv = nn.Conv2d(case.shape[1], case.outputs, **ours.geometry._asdict(), bias=False).cuda()
    upstream = case.arranged(torch.randn_like(conv(x.float())))
    autocast = torch.autocast("cuda", case.autocast, enabled=case.autocast is not None)
    for mode in ("inference", "training"):
        ours = copy.deepcopy(ours).train(mode == "training")
        modules: dict[str, Any] = {OURS: ours, REFERENCE: copy.deepcopy(ours), "Conv2d": conv}
        modules["eager"] = literal_twin(ours)
        for name, options in COMPILED.items():
            modules[name] = torch.compile(literal_twin(ours), dynamic=False, mode=options)
        runs = {
            name: gradients(module, x, upstream, case.autocast)
            if ours.training
            else inference(autocast(module.__call__), x)
            for name, module in modules.items()
        }
        runs[REFERENCE] = seafec.backend("reference")(runs[REFERENCE])
        yield Race("SEAFEC", str(case), _weights(case), mode, runs, "cuda", 0.05)


def resnet_races(batch: int, dtype: torch.dtype) -> Iterator[Race]:
    """Half precision runs channels-last."""
    case = Case((batch, 3, 224, 224), 1000, {}, dtype, channels_last=dtype != torch.float32)
    images, labels = case.arranged(torch.randn(case.shape, device="cuda")), torch.randint(1000, (batch,), device="cuda")
    autocast = torch.autocast("cuda", case.autocast, enabled=case.autocast is not None)
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    for (recipe, options), mode in product(RECIPES.items(), ("inference", "training")):
        stock, patched = torchvision.models.resnet18(), torchvision.models.resnet18()
        seafec.patch(patched, **options)
        models = {"stock": stock, OURS: randomized(patched), REFERENCE: copy.deepcopy(patched)}
        models["eager"] = literal_model(patched)
        runs = {}
        for name, model in models.items():
            model.to("cuda", memory_format=layout)
            if mode == "training":
                runs[name] = training_step(model, autocast(lambda model: F.cross_entropy(model(images), labels)))
            else:
                runs[name] = inference(autocast(model.eval().__call__), images)
        runs[REFERENCE] = seafec.backend("reference")(runs[REFERENCE])
        yield Race("ResNet-18", f"batch {batch}, {dtype}", recipe, mode, runs, "cuda", 0.05)


def race_rows(race: Race) -> Iterator[Row]:
    """The times, and the most memory that a call adds to what is held between calls."""
    yield from race.run(Settings(seed=0, quick=False, seconds=0.5))
    for name, run in race.contenders.items():
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_allocated(), run()
        added = (torch.cuda.max_memory_allocated() - before) / 2**20
        yield Row(race.group, race.case, race.weights, race.mode, torch.get_num_threads(), name, added, "MiB")


def timed_rows() -> Iterator[Row]:
    layers = [layer_races(setting) for case in TIMED for setting in settings_of(case)]
    nets = [resnet_races(batch, dtype) for batch, dtype in ((64, torch.float32), (64, _half()), (256, _half()))]
    with seafec.backend("triton"):
        for race in chain(*layers, *nets):
            yield from race_rows(race)
            torch.compiler.reset()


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
        races = [times for key, times in lines.items() if key[0] == "SEAFEC" and key[3:] == (mode, "ms")]
        if ratios := [min(times[peer] for peer in ("eager", *COMPILED)) / times[OURS] for times in races]:
            print(
                f"{mode}: {statistics.geometric_mean(ratios):.2f}x the fastest literal layer, least {min(ratios):.2f}x"
            )


def _half() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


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
