"""Overlays and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from seafec.data.masks import IGNORE
from seafec.data.masks.legend import spare_colours
from seafec.deploy.overlay import captioned, tinted

LONGEST_SIDE, SHORTEST_SIDE = 1600, 320
ERRORS = {"found": (0, 160, 255), "falsely found": (255, 0, 255), "missed": (255, 230, 0)}


def weed_errors(truth: np.ndarray, predicted: np.ndarray, weeds: Sequence[int]) -> np.ndarray:
    """0 where there is no weed, and otherwise the place in `ERRORS`, from 1."""
    true, guess = np.isin(truth, weeds), np.isin(predicted, weeds) & (truth != IGNORE)
    return np.select([guess & true, guess, true], [1, 2, 3]).astype(np.uint8)


def save_overlays(
    photo: Image.Image, truth: np.ndarray, predicted: np.ndarray, names: Sequence[str], weeds: Sequence[int], path: Path
) -> None:
    colours = spare_colours(len(names))
    legend = dict(zip(names[1:], colours[1:], strict=True))
    unlabelled = {"unlabelled": (128, 128, 128)} if (truth == IGNORE).any() else {}
    side = min(max(*photo.size, SHORTEST_SIDE), LONGEST_SIDE)
    panels = []
    for title, classes, keys in (
        ("Weeds", weed_errors(truth, predicted, weeds), ERRORS),
        ("Labels", np.where(truth == IGNORE, len(names), truth), legend | unlabelled),
        ("Prediction", predicted, legend),
    ):
        picture = tinted(photo, classes.astype(np.uint8), [(0, 0, 0), *keys.values()])
        panels.append(captioned(ImageOps.contain(picture, (side, side), Image.Resampling.NEAREST), title, keys))
    width = max(panel.width for panel in panels) + 8
    page = Image.new("RGB", (3 * width - 8, max(panel.height for panel in panels)), "white")
    for index, panel in enumerate(panels):
        page.paste(panel, (index * width, 0))
    path.parent.mkdir(parents=True, exist_ok=True)
    page.save(path, quality=90)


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
