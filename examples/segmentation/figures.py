"""Overlays and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from seafec.data.masks import IGNORE

LONGEST_SIDE = 1600


def error_overlay(photo: np.ndarray, truth: np.ndarray, predicted: np.ndarray, weeds: Sequence[int]) -> np.ndarray:
    """MSEA-Net's colours for weed: true positives green, false positives red, false negatives blue."""
    true, guess = np.isin(truth, weeds), np.isin(predicted, weeds) & (truth != IGNORE)
    colours = np.stack([guess & ~true, guess & true, true & ~guess], -1).astype(np.uint8) * 255
    return np.where((true | guess)[..., None], photo // 4 + colours // 4 * 3, photo)


def save_side_by_side(panels: Sequence[np.ndarray], path: Path) -> None:
    step = -(-max(panels[0].shape) // LONGEST_SIDE)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack([panel[::step, ::step] for panel in panels])).save(path, quality=90)


def save_confusion(confusion: np.ndarray, names: Sequence[str], folder: Path) -> None:
    # The prefixes also keep a spreadsheet from reading a class name as a formula.
    rows, columns = [f"true {name}" for name in names], [f"predicted {name}" for name in names]
    pd.DataFrame(confusion, rows, columns).to_csv(folder / "confusion.csv")
    shares = 100 * confusion / confusion.sum(1, keepdims=True).clip(1)
    figure = Figure(figsize=(2.5 + 0.7 * len(names),) * 2, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    for (row, column), share in np.ndenumerate(shares):
        axes.text(column, row, f"{share:.1f}", ha="center", va="center", color="white" if share > 50 else "black")
    axes.set_xticks(range(len(names)), names, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true", title="% of each true class")
    figure.savefig(folder / "confusion.png", dpi=120)
