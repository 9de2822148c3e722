import math
import runpy
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from common import compare, cost, report
from common.epochs import ShortEpochs
from common.flags import make_parser, run_script
from common.sweep import sweep
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

COST = {"parameters": 1e6, "gmacs": 1.0}
STEP_SECONDS = {"seafec": 1.7, "scarf": 1.2}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a sweep whose training only notes its run."""
    monkeypatch.setattr(report, "plot_comparison", lambda *_: None)
    monkeypatch.setattr("common.sweep.ms_per_image", lambda models, size: dict.fromkeys(models, 2.0))
    (tmp_path / "data").mkdir()
    for name in "ab":
        (tmp_path / "data" / name).write_text(name)

    def start(flags, during=lambda run: None, data="data"):
        args = make_parser("", epochs=1, out=tmp_path / "out").parse_args(f"--variants stock seafec {flags}".split())
        trained = []

        def train(args, run):
            assert not any(run.folder.iterdir())
            (run.folder / "log").touch()
            during(run)
            for _ in range(round(4 * args.epochs)):
                start.now += STEP_SECONDS.get(run.variant, 1)
                torch.optim.SGD([torch.zeros(1)]).step()
            trained.append(run.name)
            return {"accuracy": 80 + run.seed, **COST}

        sweep(args, train, lambda run: None, data=list((tmp_path / data).iterdir()), metrics=["accuracy"])
        return trained

    start.now = 0
    monkeypatch.setattr(cost, "clock", lambda device: start.now)
    return start


def test_an_interrupted_sweep_continues(start, tmp_path):
    def interrupt(run):
        if run.name == "seafec-seed1":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start("--seeds 0 1", interrupt)
    assert len(pd.read_csv(tmp_path / "out/results.csv")) == 3
    assert start("--seeds 0 1 1 2 --workers 0") == ["seafec-seed1", "stock-seed2", "seafec-seed2"]
    assert pd.read_csv(tmp_path / "out/results.csv")["accuracy"].tolist() == [80, 80, 81, 81, 82, 82]


@pytest.mark.parametrize("flags", ["--epochs 2", "--scales 1 3", "--val-only", "--folds 2", "--seeds 7 --alpha 0.1"])
def test_other_settings_are_refused_and_nothing_is_lost(start, tmp_path, flags):
    start("")
    before = (tmp_path / "out/results.csv").read_text()
    with pytest.raises(ValueError, match=r"other settings .* was .* and is now"):
        start(flags, lambda run: pytest.fail("trained"))
    assert (tmp_path / "out/results.csv").read_text() == before


def test_data_counts_by_content_and_not_by_place(start, tmp_path):
    start("")
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    assert start("", data="moved") == []
    (tmp_path / "moved/a").write_text("z")
    with pytest.raises(ValueError, match="data's fingerprint"):
        start("", data="moved")


def test_simultaneous_sweeps_share_the_runs(start, tmp_path):
    both_training = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(start, "--seeds 0 1 --folds 2", lambda run: both_training.wait()) for _ in range(2)]
    first, second = (job.result() for job in jobs)
    assert len(first) == len(second) == 4
    assert len({*first, *second}) == len(pd.read_csv(tmp_path / "out/results.csv")) == 8


def test_simultaneous_sweeps_with_other_settings_leave_a_usable_folder(start, tmp_path):
    with pytest.raises(ValueError, match="other settings"):
        start("--variants stock", lambda run: start("--variants seafec --epochs 2"))
    assert start("--epochs 2") == ["stock-seed42"]


def table(stock, other):
    runs = {"stock": stock, "seafec": other}
    return pd.DataFrame({"variant": v, "seed": seed, "score": s} for v in runs for seed, s in enumerate(runs[v]))


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=3, max_size=8))
def test_the_interval_is_scipys_paired_one(pairs):
    assume(len({b - a for a, b in pairs}) > 1)
    stock, other = zip(*pairs, strict=True)
    row = compare.compare(table(stock, other).sample(frac=1, random_state=0), "score", "stock").iloc[1]
    assert (row.low, row.high) == pytest.approx(tuple(stats.ttest_rel(other, stock).confidence_interval()))


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ([51, 71.1, 90.9], "better"),
        ([49, 69.1, 88.9], "worse"),
        ([55, 69, 92], "no difference was shown"),
        ([50, 70, 90], "no difference was shown"),
        ([99], "too few seeds to tell"),
        ([61, 48], "too few seeds to tell"),
        ([45.83333, 65.83334, 85.83333], "too few seeds to tell"),  # one photo of 24 on every seed
    ],
)
def test_verdicts(other, verdict):
    printed = report.format_comparison(compare.compare(table([50, 70, 90], other), "score", "stock"))
    assert verdict in printed
    assert "+0.00 to +0.00" not in printed
    assert "too few" not in verdict or printed.count(" to ") == 1  # no interval beside the verdict's own "to"


def test_a_lower_loss_is_better():
    results = table([0.5, 0.6, 0.7], [0.4, 0.51, 0.59]).rename(columns={"score": "val_loss"})
    row = compare.compare(results, "val_loss", "stock").iloc[1]
    assert (row.difference, row.verdict) == (pytest.approx(-0.1), "better")


@pytest.mark.parametrize("learners", [[], ["seafec"], ["stock", "seafec"]])
def test_it_is_said_when_nothing_was_learned(learners, tmp_path, capsys):
    results = table([20, 20, 20], [20, 21, 20])
    report.report(results.assign(learned=results["variant"].isin(learners)), ["score"], "stock", tmp_path)
    printed = capsys.readouterr().out
    assert ("Nothing was learned by" in printed) == (len(learners) < 2)
    assert ("no difference was shown" in printed) == bool(learners)
    assert pd.read_csv(tmp_path / "comparison.csv")["difference"].notna().any() == bool(learners)


@pytest.mark.parametrize(
    ("confusion", "learned"),
    [
        ([[95, 0], [5, 0]], False),  # 95% right, with one class for all
        ([[9, 0], [0, 0]], False),
        ([[6, 4], [4, 6]], False),
        ([[60, 40], [40, 60]], True),
        ([[900, 50], [5, 45]], True),  # less accurate than one class for all, and yet it finds the rare one
        ([[505_000, 495_000], [495_000, 505_000]], False),
        ([[0, 50], [50, 0]], False),
    ],
)
def test_chance(confusion, learned):
    assert compare.beats_chance(np.array(confusion)) is learned


def test_the_control_trains_for_as_long_as_the_slowest_variant(start, tmp_path, capsys):
    start("--epochs 10 --variants stock scarf seafec")
    assert "Add equal-cost" in capsys.readouterr().out
    trained = start("--epochs 10 --variants equal-cost scarf stock --seeds 42 1")
    assert trained == ["equal-cost-seed42", "scarf-seed1", "stock-seed1", "equal-cost-seed1"]
    results = pd.read_csv(tmp_path / "out/results.csv").set_index(["variant", "seed"])
    assert results.loc["equal-cost", "epochs"].to_dict() == {42: 17, 1: 12}
    assert results["train_seconds"]["equal-cost", 42] == results["train_seconds"]["seafec", 42] == 68
    assert "paired with equal-cost" in capsys.readouterr().out


def test_the_control_is_not_rounded_down_to_the_baselines_epochs(start, tmp_path):
    start("--epochs 2 --variants stock scarf equal-cost")
    assert pd.read_csv(tmp_path / "out/results.csv").set_index("variant")["epochs"]["equal-cost"] == 2.4


@given(st.integers(1, 300), st.floats(0.01, 9), st.integers(1, 32))
def test_short_epochs_add_up_to_the_fraction(photos, epochs, batch_size):
    sampler, whole = ShortEpochs(range(photos), epochs, batch_size, seed=0), math.ceil(epochs)
    drawn = list(sampler)
    assert len(set(drawn)) == len(drawn) == len(sampler) >= min(batch_size, photos)
    assert len(drawn) == min(batch_size, photos) or abs(whole * len(drawn) - epochs * photos) <= whole / 2 + 1e-9


def test_the_control_waits_for_a_run_in_another_process(start, tmp_path):
    flags = "--epochs 10 --variants stock seafec equal-cost"
    training, passed = threading.Event(), threading.Event()

    def slowly(run):
        training.set()
        assert passed.wait(60)

    with ThreadPoolExecutor() as pool:
        job = pool.submit(start, "--epochs 10 --variants seafec", slowly)
        assert training.wait(60)
        trained = start(f"{flags} --seeds 42 1", lambda run: run.name == "equal-cost-seed1" and passed.set())
    assert job.result() == ["seafec-seed42"]
    assert trained[-2:] == ["equal-cost-seed1", "equal-cost-seed42"]


@pytest.mark.parametrize("variants", ["", "stock", "seafec scarf"])
def test_the_control_needs_two_runs_to_take_its_time_from(start, variants):
    with pytest.raises(ValueError, match="needs the baseline and another"):
        start(f"--variants equal-cost {variants}")


def test_the_variants_are_timed_in_turns():
    order = []
    models = {name: torch.nn.Conv2d(3, 8, 3) for name in ("stock", "seafec")}
    for name, model in models.items():
        model.register_forward_hook(lambda *_, name=name: order.append(name))
    assert min(cost.ms_per_image(models, 16).values()) > 0
    assert len(list(groupby(order))) >= 8


def test_folds_of_several_seeds_are_not_counted_as_independent():
    results = pd.concat(table([50, 60, 70], [51 + fold, 63 + fold, 72 + fold]).assign(fold=fold) for fold in range(3))
    row = compare.compare(results, "score", "stock").iloc[1]
    assert (row.pairs, row.difference, row.verdict) == (3, 3, "better")
    assert compare.compare(results[results.seed == 0], "score", "stock").iloc[1].pairs == 3


@pytest.mark.parametrize("flags", ["--alpha 1", "--epochs 0", "--lr nan", "--folds 1", "--scales x", "--device gpu"])
def test_bad_flags_are_named(flags, capsys):
    with pytest.raises(SystemExit):
        make_parser("").parse_args(flags.split())
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err


def test_bad_input_ends_a_script_with_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^error: .*missing"):
        run_script((tmp_path / "missing").read_text)


@pytest.mark.parametrize("script", ["classify", "demo", "detect", "segment"])
def test_a_missing_extra_is_one_line(script, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("common.", "classification"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match=r"^error: pandas is not installed.*pip install .*examples"):
        runpy.run_path(str(Path(compare.__file__).parents[1] / f"{script}.py"), run_name="__main__")
