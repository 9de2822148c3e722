"""Turn the measurements into ratios, a Markdown table and a chart."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from scipy.stats import gmean

from benchmarks.suite.race import FLOORS, OURS, REFERENCE

RACE = ["group", "case", "weights", "mode", "threads"]
COLOURS = {"Conv2d": "#9e9e9e", OURS: "#2e7d32"}


def times(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each race and a column for each contender, in milliseconds."""
    return rows[rows.unit == "ms"].pivot_table("value", RACE, "contender", sort=False)


def summary(rows: pd.DataFrame) -> str:
    table = times(rows)
    ours, peers = table[OURS], table.drop(columns=[OURS, REFERENCE, *FLOORS], errors="ignore")
    floor = table.reindex(columns=["Conv2d", "stock"]).min(axis=1)
    literal = table.reindex(columns=["eager", "literal"]).min(axis=1)
    compiled = table.reindex(columns=["compiled"]).min(axis=1)
    ratios = pd.DataFrame(
        {
            "literal": literal / ours,
            "compiled": compiled / ours,
            "peer": peers.min(axis=1) / ours,
            "floor": ours / floor,
            "reference": table.reindex(columns=[REFERENCE]).min(axis=1) / literal,
        }
    )
    lines = [
        "| What | Mode | Weights | Threads | Vs literal | Vs compiled | Vs best peer | Time over stock "
        "| Reference path's time over literal |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for labels, group in ratios.groupby(["group", "mode", "weights", "threads"], sort=False):
        cells = [_spread(group[column].dropna()) for column in ratios]
        lines.append("| " + " | ".join([*map(str, labels), *cells]) + " |")
    lines += ["", "| What | Case | Weights | Measure | Of | Value |", "|---|---|---|---|---|---|"]
    for row in rows[rows.unit != "ms"].itertuples():
        lines.append(
            f"| {row.group} | {row.case} | {row.weights} | {row.mode} | {row.contender} | {row.value:.4g} {row.unit} |"
        )
    return "\n".join(lines)


def _spread(ratios: pd.Series) -> str:
    """The geometric mean over the cases, with the lowest and the highest."""
    if len(ratios) < 2:
        return "".join(f"{ratio:.2f}x" for ratio in ratios)
    return f"{gmean(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"


def chart(rows: pd.DataFrame, path: Path) -> None:
    layers = times(
        rows[(rows.group == "SEAFEC") & (rows.threads == rows.threads.max()) & (rows.contender != REFERENCE)]
    )
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.2), sharex=True, layout="constrained")
    for axis, mode in zip(axes, ("inference", "training"), strict=True):
        table = layers.xs(mode, level="mode").dropna(axis=1, how="all").dropna()
        ratios = table.div(table["Conv2d"], axis=0).apply(gmean).sort_values(ascending=False)
        names = [name if name in (OURS, *FLOORS) else f"literal, {name}" for name in ratios.index]
        bars = axis.barh(names, ratios, color=[COLOURS.get(name, "#b0bec5") for name in ratios.index])
        axis.bar_label(bars, fmt="%.1fx", padding=3)
        axis.set(title=f"SEAFEC {mode} on the CPU", xlabel=f"time over Conv2d's, geometric mean of {len(table)} shapes")
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    plt.close(figure)
