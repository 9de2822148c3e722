"""The labelled boxes and each variant's, side by side."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from ultralytics import YOLO

from detection.dataset import Box, Dataset, Photo

ROWS = 4


def plot_predictions(photos: list[Photo], dataset: Dataset, weights: dict[str, Path], size: int, path: Path) -> None:
    """Photos are picked evenly from those with boxes, before any model has seen them."""
    labelled = [photo for photo in photos if photo.boxes] or photos
    shown = labelled[:: max(len(labelled) // ROWS, 1)][:ROWS]
    pixels = [dataset.read(photo.image) for photo in shown]
    columns = {"labels": [photo.boxes for photo in shown]}
    for variant, file in weights.items():
        model: Any = YOLO(file)
        results = [model.predict(image, imgsz=size, device="cpu", verbose=False)[0] for image in pixels]
        columns[variant] = [_boxes(result) for result in results]
    height = sum(4 * image.shape[0] / image.shape[1] for image in pixels)
    figure = Figure(figsize=(4 * len(columns), height + 0.8), layout="constrained")
    grid = figure.subplots(len(shown), len(columns), squeeze=False)
    for column, (title, found) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title)
        for axes, image, boxes in zip(column, pixels, found, strict=True):
            axes.imshow(
                image[..., [2, 1, 0] if image.shape[2] > 2 else [0, 0, 0]],
                extent=(0, 1, 1, 0),
                aspect=image.shape[0] / image.shape[1],
            )
            axes.set_axis_off()
            for label, x, y, width, tall in boxes:
                axes.add_patch(Rectangle((x - width / 2, y - tall / 2), width, tall, fill=False, color=f"C{label}"))
    drawn = sorted({box.label for found in columns.values() for boxes in found for box in boxes})
    keys = [Patch(color=f"C{label}") for label in drawn]
    texts = [dataset.names[label].replace("$", r"\$") for label in drawn]
    figure.legend(keys, texts, loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=120)


def _boxes(result: Any) -> list[Box]:
    pairs = zip(result.boxes.cls.tolist(), result.boxes.xywhn.tolist(), strict=True)
    return [Box(int(label), *place) for label, place in pairs]
