"""Find the photos that are copies of one another, so that none is trained on and then scored."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dctn

from common.flags import LIKENESS
from seafec.data.images import read_photo

SIDE, BANDS, BLOCK = 64, 16, 512


def copy_groups(
    paths: Sequence[Path], likeness: float = LIKENESS, read: Callable[[Path], np.ndarray] = read_photo
) -> list[int]:
    """A number for each photo, which its copies share: saved anew, resized, brightened, mirrored or turned."""
    if likeness >= 1:
        return list(range(len(paths)))
    with ThreadPoolExecutor() as pool:
        patterns = np.stack(list(pool.map(lambda path: _pattern(read(path)), paths)))
    groups = DisjointSet(range(len(paths)))

    # Mirrors change a pattern's signs and turns transpose it. What is left bounds the likeness in every pose.
    bounds = np.sqrt((patterns**2 + patterns.swapaxes(1, 2) ** 2) / 2).reshape(len(paths), -1)
    for start in range(0, len(paths), BLOCK):
        close = bounds[start : start + BLOCK] @ bounds[: start + BLOCK].T > likeness
        for index, row in enumerate(close, start):
            if len(earlier := np.flatnonzero(row[:index])):
                best = np.tensordot(patterns[earlier], _poses(patterns[index]), ((1, 2), (1, 2))).max(1)
                for other in earlier[best > likeness].tolist():
                    groups.merge(index, other)
    return [groups[index] for index in range(len(paths))]


def join_groups(*groupings: Sequence[Hashable]) -> list[int]:
    """The groups that keep together whatever any of `groupings` does."""
    groups = DisjointSet(range(len(groupings[0])))
    for keys in groupings:
        first: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            groups.merge(index, first.setdefault(key, index))
    return [groups[index] for index in range(len(groups))]


def count_copies(groups: Sequence[int]) -> int:
    return len(groups) - len(set(groups))


def describe_copies(groups: Sequence[int]) -> str:
    """Lines to print, if there is anything to say."""
    if not (copies := count_copies(groups)):
        return ""
    return (
        f"\n{copies} photos are copies or near copies of others. If they are not, raise --likeness."
        "\nCopies stay in one split. Where yours puts them in several, the last of train, val and test keeps them."
    )


def _pattern(pixels: np.ndarray) -> np.ndarray:
    """The photo's low frequencies, of unit length. The finer ones weigh more, since all leaves share the coarse."""
    photo = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    grey = Image.fromarray(pixels).convert("L") if photo else Image.fromarray(pixels.mean(2, np.float32))
    grey = grey.resize((SIDE, SIDE), Image.Resampling.BOX)
    pattern = dctn(np.asarray(grey, np.float32), norm="ortho")[:BANDS, :BANDS] * np.hypot(*np.ogrid[:BANDS, :BANDS])
    return (pattern / max(np.linalg.norm(pattern), 1e-3)).astype(np.float32)


def _poses(pattern: np.ndarray) -> np.ndarray:
    """The patterns of the photo's eight mirrorings and turns."""
    signs = [np.resize(np.array([1, sign], np.float32), BANDS) for sign in (1, -1)]
    mirrors = np.stack([np.outer(rows, columns) for rows in signs for columns in signs])
    return np.concatenate([mirrors * pattern, mirrors * pattern.T])
