"""Training curves, and Grad-CAM with the variants side by side."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common.sweep import Run
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pytorch_grad_cam import GradCAM

from classification.classifier import Classifier
from classification.photos import Photos

SHOWN = 6


def save_gradcam(classifier: Classifier, photos: Photos, indices: list[int], run: Run) -> None:
    """Keep where the last stage looks in a few photos, spread over `indices`."""
    shown = [photos[index] for index in indices[:: max(len(indices) // SHOWN, 1)][:SHOWN]]
    batch = torch.stack([photo for photo, _ in shown])
    network: Any = classifier.network.eval()
    last_stage = network.get_submodule(network.feature_info[-1]["module"])
    cam = GradCAM(network, [last_stage])
    heat = cam(classifier.normalize(batch), targets=None)
    cam.activations_and_grads.release()
    names = np.array(photos.folders.classes)
    np.savez(
        run.folder / "gradcam.npz",
        photos=batch.permute(0, 2, 3, 1).numpy(),
        heat=heat,
        truth=names[[label for _, label in shown]],
        predicted=names[cam.outputs.argmax(1).cpu().numpy()],
    )


def plot_gradcam(runs: list[Run], path: Path) -> None:
    """The first seed's runs, which saw the same photos."""
    first = {run.variant: run for run in runs if (run.seed, run.fold) == (runs[0].seed, runs[0].fold)}
    saved = {variant: dict(np.load(run.folder / "gradcam.npz")) for variant, run in first.items()}
    photos, truth = (saved[runs[0].variant][key] for key in ("photos", "truth"))
    figure = Figure(figsize=(2.4 * len(photos), 2.5 * (len(saved) + 1)), layout="constrained")
    grid = figure.subplots(len(saved) + 1, len(photos), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, photo in enumerate(photos):
        grid[0, column].imshow(photo)
        grid[0, column].set_title(truth[column], size=7, parse_math=False)
        for axes, cam in zip(grid[1:, column], saved.values(), strict=True):
            predicted = cam["predicted"][column]
            axes.imshow(photo)
            axes.imshow(cam["heat"][column], cmap="jet", alpha=0.4, vmin=0, vmax=1)
            axes.set_title(predicted, size=7, color="black" if predicted == truth[column] else "red", parse_math=False)
    for axes, name in zip(grid[:, 0], ["photo", *saved], strict=True):
        axes.set_ylabel(name)
    figure.savefig(path, dpi=100)


def plot_curves(runs: list[Run], path: Path) -> None:
    """The mean over each variant's runs, in a band from the lowest to the highest."""
    history = pd.concat(pd.read_csv(run.folder / "history.csv").assign(variant=run.variant) for run in runs)
    titles = {"train_loss": "training loss", "val_loss": "validation loss", "val_accuracy": "validation accuracy, %"}
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for variant, rows in history.groupby("variant", sort=False):
            curve = rows.groupby("epoch")[column].agg(["mean", "min", "max"])
            axes.plot(curve["mean"], ".-", label=variant)
            axes.fill_between(curve.index, curve["min"], curve["max"], alpha=0.15)
        axes.set(xlabel="epoch", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    figure.savefig(path, dpi=120)
