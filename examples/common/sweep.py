"""Train every variant for every seed and fold, once.

A run is finished when its folder holds `result.json`, and is being trained while a process holds its lock.
So a sweep continues after an interruption, and several processes can share one output folder.
"""

import json
import shutil
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import BaseFileLock, FileLock, Timeout

from common.compare import report
from common.processes import decided_by_main, is_main, join_processes
from common.settings import differences, settings_of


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
    """Seed by seed, so that an unfinished sweep already holds pairs."""
    folds: Iterable[int | None] = range(args.folds) if args.folds else [None]
    runs = (Run(variant, seed, fold, args.out) for seed in args.seeds for fold in folds for variant in args.variants)
    return list(dict.fromkeys(runs))


def sweep(
    args: Namespace,
    train: Callable[[Run], Mapping[str, float]],
    *,
    data: Iterable[Path],
    metrics: list[str],
    figures: Callable[[list[Run]], object] | None = None,
) -> None:
    """Call `train` for each unfinished run, then write results.csv and compare the variants on `metrics`.

    `train` returns a run's columns, and every process of a torchrun launch calls it. `data` is every file that it
    reads. `figures` draws from the finished runs, and only one process at a time calls it.
    """
    join_processes(args.device)
    settings = decided_by_main(lambda: settings_of(args, data))
    runs = planned_runs(args)
    for wait in (False, True):  # first what nobody is training, then what others were training
        for run in runs:
            lock = FileLock(args.out / "runs" / f".{run.name}.lock")
            try:
                if decided_by_main(partial(_claim, run, lock, settings, wait)):
                    start = time.perf_counter()
                    columns = train(run)
                    if is_main():
                        _record(run, {**columns, "run_seconds": time.perf_counter() - start}, settings)
            finally:
                lock.release()
    if is_main():
        with _table_lock(args.out):
            report(_write_table(args.out, settings), metrics, args)
            if figures:
                figures(runs)


def _table_lock(out: Path) -> BaseFileLock:
    return FileLock(out / "runs" / ".results.lock")


def _claim(run: Run, lock: BaseFileLock, settings: dict[str, Any], wait: bool) -> bool:
    """Take an unfinished run's lock, and give it an empty folder."""
    run.folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        return False
    _finished_rows(run.out, settings)  # refuses other settings before any time is spent
    if run.result.exists():
        if not wait:
            print(f"{run.name} is already finished.")
        return False
    if run.folder.exists():
        shutil.rmtree(run.folder)
    run.folder.mkdir()
    print(f"Training {run.name}", flush=True)
    return True


def _record(run: Run, columns: Mapping[str, float], settings: dict[str, Any]) -> None:
    row = {"variant": run.variant, "seed": run.seed, **({} if run.fold is None else {"fold": run.fold}), **columns}
    with _table_lock(run.out):
        _finished_rows(run.out, settings)  # a sweep with other settings may have finished a run meanwhile
        _write_whole(run.result, json.dumps({"row": row, "settings": settings}, indent=2, default=float))
        _write_table(run.out, settings)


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


def _write_table(out: Path, settings: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(_finished_rows(out, settings))
    table = table.sort_values([column for column in ("seed", "fold", "variant") if column in table])
    _write_whole(out / "results.csv", table.round(4).to_csv(index=False, lineterminator="\n"))
    return table


def _write_whole(path: Path, text: str) -> None:
    """An interruption leaves the old file or the new one, never half of it."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
