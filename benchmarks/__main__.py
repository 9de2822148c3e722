"""Time everything on the CPU, and write benchmark.csv, benchmark.md and benchmark.png."""

import argparse
import os
import random
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

# These keep ONNX Runtime, OpenVINO and Ultralytics off the network.
os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")

import pandas as pd
import torch

from benchmarks import counts
from benchmarks.suite import backbones, hosts, layers, processes, report, tools
from benchmarks.suite.race import Race, Row, Settings

RACES: dict[str, Callable[[Settings], Iterable[Race]]] = {
    "seafec": layers.seafec_races,
    "branches": layers.branch_races,
    "export": layers.export_races,
    "resnet": hosts.resnet_races,
    "recipe": hosts.recipe_races,
    "deeplab": hosts.deeplab_races,
    "msea": hosts.msea_races,
    "patch": tools.patch_races,
    "tiling": tools.tiling_races,
    "masks": tools.mask_races,
    "families": backbones.family_races,
    "runtimes": backbones.runtime_races,
    "bf16": backbones.autocast_races,
    "yolo": hosts.yolo_races,
}
MEASURES: dict[str, Callable[[Settings], Iterable[Row]]] = {
    "memory": layers.saved_bytes,
    "start-up": processes.start_up,
    "growth": processes.growth,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    groups = [*RACES, *MEASURES, "counts"]
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the random shapes (default: new)")
    parser.add_argument("--seconds", type=float, default=1.5, help="that a comparison aims to take")
    parser.add_argument("--quick", action="store_true", help="tiny inputs and one call each: checks outputs only")
    parser.add_argument("--compile-all", action="store_true", help="race torch.compile on every shape, not on six")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args = parser.parse_args(argv)
    settings = Settings(args.seed, args.quick, args.seconds, args.compile_all)
    rows: list[Row] = []
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"seed {args.seed}, torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}")
    warnings.simplefilter("ignore")  # the exporters have much to say
    for name in args.only:
        rows += MEASURES[name](settings) if name in MEASURES else []
        for threads in args.threads if name in RACES else ():
            torch.set_num_threads(threads)
            torch.manual_seed(args.seed)
            for race in RACES[name](settings):
                rows += (measured := race.run(settings))
                results = ", ".join(f"{row.contender} {row.value:.3g}" for row in measured)
                print(
                    f"{race.group} {race.mode}, {race.case}, {race.weights}, threads {threads}: {results} ms",
                    flush=True,
                )
        if name != "counts":
            pd.DataFrame(rows).assign(seed=args.seed).to_csv(args.out / "benchmark.csv", index=False)
    if rows:
        table = pd.DataFrame(rows)
        summary = report.summary(table)
        (args.out / "benchmark.md").write_text(summary + "\n")
        if "seafec" in args.only:
            report.chart(table, args.out / "benchmark.png")
        print(f"\n{summary}\n\nWritten to {args.out}\n")
    if "counts" in args.only and not args.quick:
        counts.main()


if __name__ == "__main__":
    main()
