"""Train every variant for every seed and fold, once.

A run is finished when its folder holds `result.json`, and is being trained while a process holds its lock.
So a sweep continues after an interruption, and several processes can share one output folder.
"""

import json
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import BaseFileLock, FileLock, Timeout
from torch import nn

from common.compare import BASELINES, baseline_of
from common.cost import ms_per_image, timed_run
from common.processes import decided_by_main, is_main, join_processes
from common.report import report
from common.settings import differences, settings_of
from common.variants import CONTROL


@dataclass(frozen=True)
class Run:
    variant: str
    seed: int
    fold: int | None
    out: Path

    @property
    def name(self) -> str:
        return f"{self.variant}-seed{self.seed}" + ("" if self.fold is None else f"-fold{self.fold}")

    @property
    def folder(self) -> Path:
        """For this run's logs, weights and figures."""
        return self.out / "runs" / self.name

    @property
    def result(self) -> Path:
        return self.folder / "result.json"


def planned_runs(args: Namespace) -> list[Run]:
    """Seed by seed, so that an unfinished sweep already holds pairs. The control needs the others' times."""
    folds: Iterable[int | None] = range(args.folds) if args.folds else [None]
    variants = sorted(args.variants, key=lambda variant: variant == CONTROL)
    runs = (Run(variant, seed, fold, args.out) for seed in args.seeds for fold in folds for variant in variants)
    return list(dict.fromkeys(runs))


def sweep(
    args: Namespace,
    train: Callable[..., Mapping[str, float]],
    load: Callable[[Run], nn.Module],
    *,
    data: Iterable[Path],
    metrics: list[str],
    copies: int = 0,
    figures: Callable[[list[Run]], object] | None = None,
) -> None:
    """Call `train(args=, run=)` for each unfinished run, then write results.csv and compare the variants on `metrics`.

    `train` returns a run's columns, and every process of a torchrun launch calls it. The control's `args.epochs` need
    not be whole. `load` gives a finished run's model, to be timed. `data` is every file that `train` reads, and
    `copies` how many photos repeat another.
    `figures` draws from the finished runs, and only one process at a time calls it.
    """
    variants = set(args.variants)
    if CONTROL in variants and (len(variants) < 3 or variants.isdisjoint(BASELINES)):
        raise ValueError(f"--variants needs the baseline and another beside {CONTROL}, whose times set its epochs.")
    join_processes(args.device)
    settings = decided_by_main(lambda: settings_of(args, data, copies))
    runs = planned_runs(args)
    for wait in (False, True):  # first what nobody is training, then what others were training
        for run in runs:
            lock = FileLock(args.out / "runs" / f".{run.name}.lock")
            try:
                if epochs := decided_by_main(partial(_claim, run, args, lock, settings, wait)):
                    with timed_run(args.device) as times:
                        columns = train(args=Namespace(**vars(args) | {"epochs": epochs}), run=run)
                    if is_main():
                        _record(run, {"epochs": epochs, **columns, **times}, settings)
            finally:
                lock.release()
    if is_main():
        with _table_lock(args.out):
            rows = _finished_rows(args.out, settings)
            each = {row["variant"]: Run(row["variant"], row["seed"], row.get("fold"), args.out) for row in rows}
            times = ms_per_image({variant: load(run) for variant, run in each.items()}, args.image_size)
            results = _write_table([row | {"ms_per_image": times[row["variant"]]} for row in rows], args.out)
            report(results, metrics, baseline_of([*args.variants, *each]), args.out)
            if figures:
                figures(runs)


def _table_lock(out: Path) -> BaseFileLock:
    return FileLock(out / "runs" / ".results.lock")


def _claim(run: Run, args: Namespace, lock: BaseFileLock, settings: dict[str, Any], wait: bool) -> float | None:
    """Take an unfinished run's lock, give it an empty folder, and return its epochs."""
    run.folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        return None
    rows = _finished_rows(run.out, settings)  # refuses other settings before any time is spent
    if run.result.exists():
        if not wait:
            print(f"{run.name} is already finished.")
        return None
    if epochs := _equal_cost_epochs(run, args, rows) if run.variant == CONTROL else args.epochs:
        if run.folder.exists():
            shutil.rmtree(run.folder)
        run.folder.mkdir()
        print(f"Training {run.name} for {epochs} epochs", flush=True)
    return epochs


def _equal_cost_epochs(run: Run, args: Namespace, rows: list[dict[str, Any]]) -> float | None:
    """The baseline's epochs that take as long as the slowest other variant's, or None while one is in training."""
    pace = {
        row["variant"]: row.get("train_seconds", row["run_seconds"]) / row.get("epochs", args.epochs)
        for row in rows
        if (row["seed"], row.get("fold")) == (run.seed, run.fold)
    }
    if set(args.variants) - set(pace) != {CONTROL}:
        return None
    baseline = pace.pop(baseline_of(pace))
    return max(round(args.epochs * max(pace.values()) / baseline, 2), 0.01)


def _record(run: Run, columns: Mapping[str, float], settings: dict[str, Any]) -> None:
    row = {"variant": run.variant, "seed": run.seed, **({} if run.fold is None else {"fold": run.fold}), **columns}
    with _table_lock(run.out):
        _finished_rows(run.out, settings)  # a sweep with other settings may have finished a run meanwhile
        _write_whole(run.result, json.dumps({"row": row, "settings": settings}, indent=2, default=float))
        _write_table(_finished_rows(run.out, settings), run.out)


def _finished_rows(out: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for path in sorted(out.glob("runs/*/result.json")):
        result = json.loads(path.read_text(encoding="utf-8"))
        if changed := differences(result["settings"], settings):
            raise ValueError(
                f"{out} holds a run with other settings ({path.parent.name}): {'; '.join(changed)}. "
                "Choose another --out, or go back to those settings."
            )
        rows.append(result["row"])
    return rows


def _write_table(rows: list[dict[str, Any]], out: Path) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    table = table.sort_values([column for column in ("seed", "fold", "variant") if column in table])
    _write_whole(out / "results.csv", table.round(4).to_csv(index=False, lineterminator="\n"))
    return table


def _write_whole(path: Path, text: str) -> None:
    """An interruption leaves the old file or the new one, never half of it."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
