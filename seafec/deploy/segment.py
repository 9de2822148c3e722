"""Segment image files of any size in bounded memory."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from seafec.deploy import products
from seafec.deploy.blending import Span, best_class, blend
from seafec.deploy.info import NODATA, SegmenterInfo
from seafec.deploy.scene import Scene, open_scene
from seafec.deploy.tiling import TilePredictor
from seafec.extras import needs

with needs("geo"):
    from tqdm import tqdm

STRIP_BYTES = 320 * 2**20  # for one row of tiles, which leaves most of 2 GB to torch and the model


class Outputs(NamedTuple):
    """One image's files, in the order that they appear. The class map comes last, so it means 'finished'."""

    overlay: Path
    cover: Path
    legend: Path
    class_map: Path

    @classmethod
    def named(cls, folder: Path, name: str) -> "Outputs":
        endings = "overlay.png", "cover.csv", "classes.tif.aux.xml", "classes.tif"
        return cls(*(folder / f"{name}_{ending}" for ending in endings))


def plan_outputs(images: Sequence[Path], folder: Path, model: Path) -> dict[Path, Outputs]:
    """Name each image's files after it, and after its folders and extension too where that is not enough."""
    unique = {image.resolve(): image for image in images}.values()
    stems = Counter(image.stem.casefold() for image in unique)
    clashing = {image: os.path.abspath(image) for image in unique if stems[image.stem.casefold()] > 1}
    inputs = {str(path.resolve()).casefold(): path for path in (*images, model)}
    plan: dict[Path, Outputs] = {}
    taken: dict[str, Path] = {}
    for image in unique:
        name = image.stem
        if image in clashing:
            relative = Path(clashing[image]).relative_to(os.path.commonpath(list(clashing.values())))
            name = "_".join([*relative.parent.parts, image.stem, image.suffix[1:]])
        if (other := taken.setdefault(name.casefold(), image)) != image:
            raise ValueError(f"{other} and {image} would be written to the same files. Rename one.")
        plan[image] = Outputs.named(folder, name)
        for output in plan[image]:
            if victim := inputs.get(str(output.resolve()).casefold()):
                raise ValueError(f"The input {victim} would be overwritten by a result. Choose another --out.")
    return plan


def segment_file(
    predictor: TilePredictor, image: Path, outputs: Outputs, bands: Sequence[int] | None = None, quiet: bool = False
) -> list[products.Cover]:
    """Write the image's files. They get their names only once all are complete."""
    info, folder = predictor.info, outputs.class_map.parent
    assert info is not None
    with open_scene(image, info, bands) as scene:
        rows, panels = predictor.lay(scene.height), lay_panels(predictor, scene, info)
        folder.mkdir(parents=True, exist_ok=True)
        tiles = len(rows) * sum(len(columns) for _, columns in panels)
        with (
            tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch,
            tqdm(total=tiles, desc=image.name, unit="tile", disable=quiet, mininterval=1) as progress,
        ):
            drafts = Outputs(*(Path(scratch, name) for name in ("overlay", "cover", "map.aux.xml", "map")))
            overlay, counts = products.Overlay(scene, info), torch.zeros(NODATA + 1, dtype=torch.int64)

            def pieces() -> Iterator[tuple[int, int, np.ndarray]]:
                for top, left, pixels, classes in classify(predictor, scene, rows, panels, progress):
                    overlay.add(top, left, pixels, classes)
                    counts.add_(torch.from_numpy(classes).flatten().bincount(minlength=len(counts)))
                    yield top, left, classes

            products.write_class_map(drafts.class_map, pieces(), scene, info)
            cover = products.measure_cover(counts[: len(info.classes)].tolist(), scene, info)
            products.write_cover(drafts.cover, cover)
            products.write_legend(drafts.legend, info)
            overlay.save(drafts.overlay)

            # An earlier run's map must not outlive its companions, nor the overviews that QGIS built for it.
            for stale in (outputs.class_map, Path(f"{outputs.class_map}.ovr")):
                stale.unlink(missing_ok=True)
            for draft, output in zip(drafts, outputs, strict=True):
                draft.replace(output)
    return cover


def lay_panels(predictor: TilePredictor, scene: Scene, info: SegmenterInfo) -> list[tuple[slice, list[Span]]]:
    """Ranges of columns whose row of tiles fits in memory, each with the tiles that touch it.

    Tiles on a seam run once for each side, so the map does not depend on where the seams fall.
    """
    # The logits, three copies of the pixels while they are read, and the temporaries of the argmax.
    pixel_bytes = 4 * len(info.classes) + 3 * (info.bands + 1) * np.dtype(info.dtype).itemsize + 8
    widest = STRIP_BYTES // (min(predictor.side, scene.height) * pixel_bytes)
    if widest < min(predictor.side, scene.width):
        raise ValueError(
            f"A tile covers {predictor.side} x {predictor.side} pixels of {scene.dataset.name}, too many to hold "
            f"{len(info.classes)} classes for. Reduce the image first, or use a smaller --tile or a larger --scale."
        )
    step = max(widest // products.BLOCK, 1) * products.BLOCK
    columns = predictor.lay(scene.width)
    parts = [slice(left, min(left + step, scene.width)) for left in range(0, scene.width, step)]
    return [(part, [span for span in columns if span.start < part.stop and span.stop > part.start]) for part in parts]


def classify(
    predictor: TilePredictor, scene: Scene, rows: list[Span], panels: list[tuple[slice, list[Span]]], progress: tqdm
) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
    """Yield the top, left, pixels and classes of each piece of the map."""
    for part, columns in panels:
        own = slice(part.start - columns[0].start, part.stop - columns[0].start)
        for strip in blend(predictor, scene.read, rows, columns, predictor.batch_size, progress.update):
            pixels = strip.pixels[..., own].numpy()
            if strip.logits is None:
                classes = np.full(pixels.shape[1:], NODATA, np.uint8)
            else:
                classes = best_class(strip.logits[..., own]).contiguous().numpy()
                if strip.valid is not None:
                    classes[~strip.valid[:, own].numpy()] = NODATA
            yield strip.rows.start, part.start, pixels, classes
