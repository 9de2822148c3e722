"""Scores of whole photos, in percent, from counts that are summed over the split."""

from collections.abc import Sequence

import cv2
import numpy as np

from seafec.data.masks import IGNORE


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Pixel counts, with a row for each true class."""
    labelled = truth != IGNORE
    cells = truth[labelled].astype(np.int64) * classes + predicted[labelled]
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def boundary_counts(truth: np.ndarray, predicted: np.ndarray, classes: int, tolerance: int) -> np.ndarray:
    """For each class: true edge pixels that were found, all true ones, predicted ones that are right, all predicted.

    An edge pixel matches if the other map has one of its class within `tolerance` pixels (Csurka et al., 2013).
    """
    y, x = np.ogrid[-tolerance : tolerance + 1, -tolerance : tolerance + 1]
    disc = (x**2 + y**2 <= tolerance**2).astype(np.uint8)
    labelled = truth != IGNORE
    counts = []
    for index in range(classes):
        true, guess = (_edge(labels == index, labelled) for labels in (truth, predicted))
        counts.append([(true & _grow(guess, disc)).sum(), true.sum(), (guess & _grow(true, disc)).sum(), guess.sum()])
    return np.array(counts)


def _grow(region: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return cv2.dilate(region.astype(np.uint8), shape).astype(bool)


def _edge(region: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """The region's pixels beside a labelled pixel of another class. The photo's border is no edge."""
    return region & labelled & _grow(~region & labelled, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))


def summarise(confusion: np.ndarray, boundaries: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Unweighted means over the classes, then each class. A class in neither truth nor prediction has no score."""
    right, true, guessed = np.diag(confusion), confusion.sum(1), confusion.sum(0)
    found, true_edges, hits, guessed_edges = boundaries.T
    edge_recall, edge_precision = _ratio(found, true_edges), _ratio(hits, guessed_edges)
    by_class = {
        "iou": _ratio(right, true + guessed - right),
        "precision": _ratio(right, guessed),
        "recall": _ratio(right, true),
        "f1": _ratio(2 * right, true + guessed),
        "boundary_f1": _ratio(2 * edge_precision * edge_recall, edge_precision + edge_recall),
    }
    means: dict[str, float] = {}
    each: dict[str, float] = {}
    for score, values in by_class.items():
        present = (true_edges + guessed_edges if score == "boundary_f1" else true + guessed) > 0
        means["miou" if score == "iou" else score] = values[present].mean() if present.any() else np.nan
        each |= {f"{score}_{name}": v if p else np.nan for name, v, p in zip(names, values, present, strict=True)}
    scores = {**means, "accuracy": right.sum() / max(confusion.sum(), 1), **each}
    return {name: 100 * float(value) for name, value in scores.items()}


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)
