"""Is a variant better than the baseline? Paired differences, with Student's t intervals."""

import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

BASELINES = ("stock", "unet")
ROUNDING = 1e-4  # of a float32 score in percent
COSTS = ["parameters", "gmacs", "ms_per_image", "run_seconds"]


def interval(differences: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean, or NaN where there is no spread to estimate it from.

    On a small test set a few seeds can all differ by the same one photo, which is chance and not certainty.
    """
    values = pd.Series(differences, dtype=float)
    if len(values) < 2 or (values.std() < ROUNDING and values.any()):
        return math.nan, math.nan
    half = stats.t.ppf(0.975, len(values) - 1) * values.sem()
    return values.mean() - half, values.mean() + half


def compare(results: pd.DataFrame, metric: str, baseline: str) -> pd.DataFrame:
    """One row for each variant, the baseline first. Higher scores are better.

    Runs pair up by seed and fold. Every seed's folds score the same images, so with several seeds the folds are
    averaged first and the seeds are the samples. With one seed, its folds are.
    """
    keys = [key for key in ("seed", "fold") if key in results]
    scores = results.pivot(index=keys, columns="variant", values=metric)
    rows = []
    for variant in sorted(results["variant"].unique(), key=lambda variant: variant != baseline):
        row = {"variant": variant, "runs": scores[variant].count(), "mean": scores[variant].mean()}
        if variant == baseline:
            row |= {"pairs": 0, "difference": math.nan, "low": math.nan, "high": math.nan, "verdict": "baseline"}
        else:
            paired = (scores[variant] - scores[baseline]).dropna()
            by_seed = paired.groupby("seed").mean()
            samples = by_seed if len(by_seed) > 1 else paired
            low, high = interval(samples.tolist())
            row |= {"pairs": len(samples), "difference": samples.mean(), "low": low, "high": high}
            row["verdict"] = _verdict(low, high)
        rows.append(row | results[results["variant"] == variant].reindex(columns=COSTS).mean().to_dict())
    return pd.DataFrame(rows)


def _verdict(low: float, high: float) -> str:
    if math.isnan(low):
        return "too few seeds to tell"
    return "better" if low > 0 else "worse" if high < 0 else "no difference was shown"


def format_comparison(comparison: pd.DataFrame) -> str:
    def show(column: str, template: str, unit: float = 1) -> pd.Series:
        return (comparison[column] / unit).map(lambda value: "" if math.isnan(value) else template.format(value))

    columns = {
        "variant": comparison["variant"],
        "runs": comparison["runs"],
        "mean": show("mean", "{:.2f}"),
        "difference": show("difference", "{:+.2f}"),
        "95% interval": show("low", "{:+.2f} to ") + show("high", "{:+.2f}"),
        "verdict": comparison["verdict"],
        "M params": show("parameters", "{:.2f}", 1e6),
        "GMACs": show("gmacs", "{:.2f}"),
        "ms/image": show("ms_per_image", "{:.1f}"),
        "s/run": show("run_seconds", "{:.0f}"),
    }
    return pd.DataFrame(columns).to_string(index=False)


def plot_comparison(results: pd.DataFrame, comparisons: dict[str, pd.DataFrame], path: Path) -> None:
    """A row for each metric: every run's score, the paired differences, and the costs."""
    height = 1.3 + 0.4 * results["variant"].nunique()
    figure = Figure(figsize=(13, height * len(comparisons)), layout="constrained")
    grid = figure.subplots(len(comparisons), 4, sharey=True, squeeze=False, width_ratios=[2, 2, 1, 1])
    for (scores, differences, size, speed), (metric, table) in zip(grid, comparisons.items(), strict=True):
        for y, row in enumerate(table.itertuples()):
            values = results.loc[results["variant"] == row.variant, metric]
            scores.plot(values, [y] * len(values), "o", color=f"C{y}", alpha=0.4)
            scores.plot(row.mean, y, "|", color=f"C{y}", markersize=18, markeredgewidth=2)
            differences.errorbar(row.difference, y, xerr=row.high - row.difference, fmt="o", color=f"C{y}", capsize=4)
            differences.text(0.99, y - 0.15, row.verdict, ha="right", transform=differences.get_yaxis_transform())
            size.barh(y, row.parameters / 1e6, height=0.5, color=f"C{y}")
            speed.barh(y, row.ms_per_image, height=0.5, color=f"C{y}")
        differences.axvline(0, color="grey", linewidth=1)
        scores.set_yticks(range(len(table)), table["variant"])
        scores.set(xlabel=f"{metric}, %: each run and the mean", ylim=(len(table) - 0.5, -0.6))
        differences.set(xlabel=f"difference from {table['variant'][0]}, with its 95% interval")
        size.set(xlabel="M parameters")
        speed.set(xlabel="ms per image")
    figure.savefig(path, dpi=120)


def report(results: pd.DataFrame, metrics: list[str], args: Namespace) -> None:
    """Print the comparison of every finished run in `args.out`, and save it as a table and a figure."""
    baseline = next(name for name in (*BASELINES, *args.variants) if name in set(results["variant"]))
    comparisons = {metric: compare(results, metric, baseline) for metric in metrics}
    for metric, comparison in comparisons.items():
        print(f"\n{metric} (%) on held-out images, paired with {baseline}\n{format_comparison(comparison)}")
    table = pd.concat(comparisons, names=["metric", "row"]).droplevel("row")
    table.round(4).to_csv(args.out / "comparison.csv")
    plot_comparison(results, comparisons, args.out / "comparison.png")
    print(f"\nresults.csv, comparison.csv and comparison.png are in {args.out}")
