"""Lay overlapping tiles over an image and blend their logits, one row of tiles at a time."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# Rows and columns -> pixels (C, h, w), and which of them hold data (h, w), or None for an image that has no gaps.
Read = Callable[[slice, slice], tuple[Tensor, Tensor | None]]
# Tiles (B, C, h, w), and which pixels hold data (B, h, w) -> logits (B, classes, h, w).
Predict = Callable[[Tensor, Tensor | None], Tensor]


class Span(NamedTuple):
    """One tile's extent along one axis, and its share of each pixel there."""

    start: int
    stop: int
    weight: Tensor


class Strip(NamedTuple):
    """Finished rows. `logits` is None until some tile has held data, and is reused for the next strip."""

    rows: slice
    pixels: Tensor
    valid: Tensor | None
    logits: Tensor | None


def lay_tiles(length: int, tile: int, overlap: int) -> list[Span]:
    """Tiles along one axis, the last moved back to end at the edge. At each pixel the weights sum to one.

    Where a tile cuts through the image, the model sees padding in place of the real neighbours. So the outer
    quarter of the overlap counts for nothing, and the middle half fades from one tile to the next.
    """
    tile = min(tile, length)
    starts = [*range(0, length - tile, max(tile - overlap, 1)), length - tile]
    margin = overlap // 4
    rise = ((torch.arange(tile) + 0.5 - margin) / max(overlap - 2 * margin, 0.5)).clamp(0, 1)
    flat, total, spans = torch.ones(tile), torch.zeros(length), []
    for start in starts:
        weight = torch.minimum(rise if start > 0 else flat, rise.flip(0) if start + tile < length else flat)
        total[start : start + tile] += weight
        spans.append(Span(start, start + tile, weight))
    return [Span(start, stop, weight / total[start:stop]) for start, stop, weight in spans]


def blend(
    predict: Predict,
    read: Read,
    rows: list[Span],
    columns: list[Span],
    batch_size: int,
    advance: Callable[[int], object] = lambda tiles: None,
) -> Iterator[Strip]:
    """Yield the area under the tiles from top to bottom, holding one row of tiles. Tiles without data are skipped."""
    left, right = columns[0].start, columns[-1].stop
    columns = [Span(start - left, stop - left, weight) for start, stop, weight in columns]
    logits = None
    ends = [*(below.start for below in rows[1:]), rows[-1].stop]
    for row, end, (pixels, valid) in zip(rows, ends, read_once(read, rows, slice(left, right)), strict=True):
        filled = columns
        if valid is not None:
            has_data = valid.view(torch.uint8).amax(0)
            filled = [column for column in columns if has_data[column.start : column.stop].any()]
            advance(len(columns) - len(filled))
        for first in range(0, len(filled), batch_size):
            batch = filled[first : first + batch_size]
            predicted = predict(cut(pixels, batch), None if valid is None else cut(valid, batch))
            if logits is None:
                logits = predicted.new_zeros(*predicted.shape[1:3], right - left)
            for tile, (start, stop, weight) in zip(predicted, batch, strict=True):
                logits[..., start:stop].addcmul_(tile, torch.outer(row.weight, weight).to(tile.device))
            advance(len(batch))

        done = end - row.start
        yield Strip(
            slice(row.start, end),
            pixels[:, :done],
            None if valid is None else valid[:done],
            None if logits is None else logits[:, :done],
        )
        if logits is not None:
            for plane in logits:  # a plane at a time, to keep the copy small
                kept = len(plane) - done
                plane[:kept] = plane[done:].clone()
                plane[kept:] = 0


def read_once(read: Read, rows: list[Span], columns: slice) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each row of tiles. Rows that overlap are kept, since JPEG and PNG go back only by decoding from the top."""
    pixels, valid = read(slice(rows[0].start, rows[0].stop), columns)
    yield pixels, valid
    for above, row in pairwise(rows):
        more_pixels, more_valid = read(slice(above.stop, row.stop), columns)
        step = row.start - above.start
        pixels = torch.cat([pixels[:, step:], more_pixels], 1)
        if valid is not None and more_valid is not None:
            valid = torch.cat([valid[step:], more_valid])
        yield pixels, valid


def cut(strip: Tensor, columns: list[Span]) -> Tensor:
    return torch.stack([strip[..., start:stop] for start, stop, _ in columns])


def best_class(logits: Tensor) -> Tensor:
    """`logits.argmax(0)`, which torch does several times slower on a CPU."""
    best = logits[0].clone()
    classes = torch.zeros_like(best, dtype=torch.uint8 if len(logits) <= 256 else torch.int32)
    for index in range(1, len(logits)):
        torch.maximum(classes, (logits[index] > best).to(classes.dtype).mul_(index), out=classes)
        torch.maximum(best, logits[index], out=best)
    return classes
