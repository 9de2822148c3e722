"""The comparison as printed tables, a CSV file and a figure."""

import math
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from common.compare import LOSS, compare, unlearned
from common.variants import CONTROL

Comparisons = dict[tuple[str, str], pd.DataFrame]


def report(results: pd.DataFrame, metrics: Sequence[str], baseline: str, out: Path) -> None:
    """Compare every finished run with the baseline, and then with the equal-cost control."""
    variants = set(results["variant"])
    metrics = [*metrics, LOSS] if LOSS in results else metrics
    comparisons = {(metric, baseline): compare(results, metric, baseline) for metric in metrics}
    if CONTROL in variants:
        rivals = results[results["variant"] != baseline]
        comparisons |= {(metric, CONTROL): compare(rivals, metric, CONTROL) for metric in metrics}
    for (metric, against), comparison in comparisons.items():
        print(f"\n{_title(metric)}, paired with {against}\n{format_comparison(comparison, 3 if metric == LOSS else 2)}")
    print(f"\nCosts\n{format_costs(comparisons[metrics[0], baseline])}\n")
    if failed := unlearned(results):
        print(
            f"Nothing was learned by {', '.join(failed)}: no better than chance, or than one class for everything. "
            "Train for longer, change --lr or check the labels before you compare."
        )
    if CONTROL not in variants and len(variants) > 1:
        print(f"Add {CONTROL} to --variants to see what {baseline} does with as much training time.")
    table = pd.concat(comparisons, names=["metric", "against", "row"]).droplevel("row").reset_index("against")
    table[[*table.columns[1:], "against"]].round(4).to_csv(out / "comparison.csv")
    plot_comparison(results, comparisons, out / "comparison.png")
    print(f"results.csv, comparison.csv and comparison.png are in {out}")


def _title(metric: str) -> str:
    return "validation loss" if metric == LOSS else f"{metric} (%) on held-out images"


def _show(values: pd.Series, template: str) -> pd.Series:
    return values.map(lambda value: "" if math.isnan(value) else template.format(value))


def format_comparison(comparison: pd.DataFrame, digits: int = 2) -> str:
    signed = f"{{:+.{digits}f}}"
    columns = {
        "variant": comparison["variant"],
        "runs": comparison["runs"],
        "mean": _show(comparison["mean"], f"{{:.{digits}f}}"),
        "difference": _show(comparison["difference"], signed),
        "95% interval": _show(comparison["low"], signed + " to ") + _show(comparison["high"], signed),
        "verdict": comparison["verdict"],
    }
    return pd.DataFrame(columns).to_string(index=False)


def format_costs(comparison: pd.DataFrame) -> str:
    columns = {
        "variant": comparison["variant"],
        "M params": _show(comparison["parameters"] / 1e6, "{:.2f}"),
        "GMACs": _show(comparison["gmacs"], "{:.3f}"),
        "ms/image": _show(comparison["ms_per_image"], "{:.2f}"),
        "s of training": _show(comparison["train_seconds"], "{:.0f}"),
    }
    return pd.DataFrame(columns).to_string(index=False)


def plot_comparison(results: pd.DataFrame, comparisons: Comparisons, path: Path) -> None:
    """A row for each comparison: every run's score, the paired differences, and the costs."""
    variants = next(iter(comparisons.values()))["variant"].tolist()
    figure = Figure(figsize=(13, (1.0 + 0.4 * len(variants)) * len(comparisons)), layout="constrained")
    grid = figure.subplots(len(comparisons), 4, sharey=True, squeeze=False, width_ratios=[2, 2, 1, 1])
    for (scores, differences, cost, speed), ((metric, against), table) in zip(grid, comparisons.items(), strict=True):
        for row in table.itertuples():
            y, values = variants.index(row.variant), results.loc[results["variant"] == row.variant, metric]
            scores.plot(values, [y] * len(values), "o", color=f"C{y}", alpha=0.4)
            scores.plot(row.mean, y, "|", color=f"C{y}", markersize=18, markeredgewidth=2)
            differences.errorbar(row.difference, y, xerr=row.high - row.difference, fmt="o", color=f"C{y}", capsize=4)
            differences.text(0.99, y - 0.15, row.verdict, ha="right", transform=differences.get_yaxis_transform())
            cost.barh(y, row.train_seconds, height=0.5, color=f"C{y}")
            speed.barh(y, row.ms_per_image, height=0.5, color=f"C{y}")
        differences.axvline(0, color="grey", linewidth=1)
        scores.set_yticks(range(len(variants)), variants)
        scores.set(xlabel=f"{_title(metric)}: each run and the mean", ylim=(len(variants) - 0.5, -0.6))
        differences.set(xlabel=f"difference from {against}, with its 95% interval")
        cost.set(xlabel="seconds of training")
        speed.set(xlabel="ms per image")
    figure.savefig(path, dpi=120)
