"""Segment image files of any size in bounded memory."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from seafec.data.bands import spell_bands
from seafec.data.raster import Raster, open_raster
from seafec.deploy import products
from seafec.deploy.blending import Span, best_class, blend
from seafec.deploy.info import NODATA, SegmenterInfo
from seafec.deploy.overlay import Overlay
from seafec.deploy.runtime import OnnxModel
from seafec.deploy.tiling import OVERLAP, TilePredictor
from seafec.extras import needs

with needs("geo"):
    import rasterio
    from tqdm import tqdm

if TYPE_CHECKING:
    from seafec.deploy.spray import Spray

STRIP_BYTES = 320 * 2**20  # for one row of tiles, which leaves most of 2 GB to torch and the model
COARSEST = 4  # times the training images' pixel
# The class map is first: it says whose the others are.
ENDINGS = ["classes.tif", "classes.tif.aux.xml", "cover.csv", "overlay.png"]
ENDINGS += [f"spray.{suffix}" for suffix in ("gpkg", "shp", "shx", "dbf", "prj", "cpg")]
# What QGIS builds beside a result, and would go on using for the next.
CACHES = {"classes.tif": ["classes.tif.ovr"], "spray.shp": ["spray.qix"], "spray.gpkg": ["spray.gpkg-wal"]}

Outputs = dict[str, Path]  # by ending


@dataclass(frozen=True)
class Options:
    """The flags of `seafec segment`."""

    bands: Sequence[int] | None = None
    scale: float | None = None
    nodata: str | None = None
    tile: int | None = None
    overlap: float = OVERLAP
    batch_size: int | None = None
    quiet: bool = False
    spray: "Spray | None" = None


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
        plan[image] = {ending: folder / f"{name}_{ending}" for ending in ENDINGS}
        for output in plan[image].values():
            if victim := inputs.get(str(output.resolve()).casefold()):
                raise ValueError(f"The input {victim} would be overwritten by a result. Choose another --out.")
    return plan


def segment_file(model: OnnxModel, image: Path, outputs: Outputs, options: Options) -> None:
    """Write the image's files. They get their names only once all are complete."""
    info, folder = model.info, outputs["classes.tif"].parent
    assert info is not None
    with open_raster(image, options.nodata) as scene, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        scene.choose(info.band_names, info.dtype, options.bands)
        if options.spray:
            options.spray.grid(scene)
        scale, reason = choose_scale(scene, info, options)
        predictor = TilePredictor(model, options.tile, options.overlap, options.batch_size, replace(info, scale=scale))
        rows, panels = predictor.lay(scene.height), lay_panels(predictor, scene, info)
        scene.check_whole()
        check_owner(outputs, image, source := fingerprint(image))
        print(f"{image} -> {outputs['classes.tif']}")
        print(f"  Bands {' '.join(map(str, scene.bands))} are the model's {spell_bands(info.band_names)}.")
        print(f"  Scale {scale:.3g}, {reason}.")

        folder.mkdir(parents=True, exist_ok=True)
        tiles = len(rows) * sum(len(columns) for _, columns in panels)
        with (
            tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch,
            tqdm(total=tiles, desc=image.name, unit="tile", disable=options.quiet, mininterval=1) as progress,
        ):
            drafts = {ending: Path(scratch, ending) for ending in outputs}
            overlay, counts = Overlay(scene.height, scene.width, info), torch.zeros(NODATA + 1, dtype=torch.int64)

            def pieces() -> Iterator[tuple[int, int, np.ndarray]]:
                for top, left, pixels, classes in classify(predictor, scene, rows, panels, progress):
                    overlay.add(top, left, pixels, classes)
                    counts.add_(torch.from_numpy(classes).flatten().bincount(minlength=len(counts)))
                    yield top, left, classes

            products.write_class_map(drafts["classes.tif"], pieces(), scene, info, source)
            cover = products.write_cover(drafts["cover.csv"], counts[: len(info.classes)].tolist(), scene, info)
            products.write_legend(drafts["classes.tif.aux.xml"], info)
            overlay.save(drafts["overlay.png"], image.name)
            sprayed = options.spray and options.spray.write(
                drafts["classes.tif"], scene, drafts["spray.gpkg"], drafts["spray.shp"]
            )
            check_owner(outputs, image, source)  # another run may have finished meanwhile
            publish({ending: draft for ending, draft in drafts.items() if draft.exists()}, outputs)

    print(cover)
    if sprayed:
        print(f"  Spray {sprayed} -> {outputs['spray.gpkg']}")
    elif outputs["spray.gpkg"].exists():
        print(f"  {outputs['spray.gpkg']} is from an earlier run. Give --spray to renew it.")


def choose_scale(scene: Raster, info: SegmenterInfo, options: Options) -> tuple[float, str]:
    """What brings plants to their size in training, and how that is known."""
    if options.scale is not None:
        return options.scale, "as given"
    advice = f"Give --scale: {info.scale:g} times this image's centimetres a pixel, over"
    if info.resolution is None and options.spray:
        raise ValueError(f"A spray map needs the right scale, and the model has no resolution. {advice} its photos'.")
    if info.resolution is None:
        return info.scale, "as in training, whose ground resolution the model does not know"
    trained = f"{100 * info.resolution:.3g} cm"
    if scene.resolution is None:
        raise ValueError(f"{scene.path} has no ground resolution. {advice} the training images' {trained}.")
    ratio = scene.resolution / info.resolution
    reason = f"from {100 * scene.resolution:.3g} cm a pixel here and {trained} in training"
    if ratio > COARSEST:
        raise ValueError(f"{scene.path} is too coarse, {reason}. To go on, give --scale {info.scale * ratio:.3g}.")
    return info.scale * (1 if abs(ratio - 1) < 0.02 else ratio), reason  # resampling by less would only blur


def fingerprint(image: Path) -> str:
    """Of the content, since each flight's card has the same names and paths."""
    content = hashlib.sha256()
    with image.open("rb") as file:
        while chunk := file.read(2**24):
            content.update(chunk)
    return content.hexdigest()


def check_owner(outputs: Outputs, image: Path, source: str) -> None:
    if taken := [path for path in outputs.values() if path.exists()]:
        with suppress(rasterio.errors.RasterioIOError), rasterio.open(outputs["classes.tif"]) as earlier:
            if earlier.tags().get(products.SOURCE) == source:
                return
        raise ValueError(
            f"{taken[0]} is not known to come from this {image}, and would be replaced. "
            "Choose another --out, or move those results away."
        )


def publish(drafts: Outputs, outputs: Outputs) -> None:
    """Replace each file in one step, and put the earlier ones back if that is interrupted or fails."""
    backups = {ending: draft.with_name(f"old-{ending}") for ending, draft in drafts.items()}
    for ending in drafts:
        if outputs[ending].exists():
            shutil.copy2(outputs[ending], backups[ending])
    try:
        for ending, draft in drafts.items():
            draft.replace(outputs[ending])
            for cache in CACHES.get(ending, []):
                Path(str(outputs[ending]).removesuffix(ending) + cache).unlink(missing_ok=True)
    except BaseException:
        for ending in reversed([ending for ending, draft in drafts.items() if not draft.exists()]):
            if backups[ending].exists():
                backups[ending].replace(outputs[ending])
            else:
                outputs[ending].unlink()
        raise


def lay_panels(predictor: TilePredictor, scene: Raster, info: SegmenterInfo) -> list[tuple[slice, list[Span]]]:
    """Ranges of columns whose row of tiles fits in memory, each with the tiles that touch it.

    Tiles on a seam run once for each side, so the map does not depend on where the seams fall.
    """
    # The logits, three copies of the pixels while they are read, and the temporaries of the argmax.
    pixel_bytes = 4 * len(info.classes) + 3 * (info.bands + 1) * np.dtype(info.dtype).itemsize + 8
    widest = STRIP_BYTES // (min(predictor.side, scene.height) * pixel_bytes)
    if widest < min(predictor.side, scene.width):
        raise ValueError(
            f"A tile covers {predictor.side} x {predictor.side} pixels of {scene.path}, too many to hold "
            f"{len(info.classes)} classes for. Reduce the image first, or use a smaller --tile or a larger --scale."
        )
    step = max(widest // products.BLOCK, 1) * products.BLOCK
    columns = predictor.lay(scene.width)
    parts = [slice(left, min(left + step, scene.width)) for left in range(0, scene.width, step)]
    return [(part, [span for span in columns if span.start < part.stop and span.stop > part.start]) for part in parts]


def classify(
    predictor: TilePredictor, scene: Raster, rows: list[Span], panels: list[tuple[slice, list[Span]]], progress: tqdm
) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
    """Yield the top, left, pixels and classes of each piece of the map."""

    def read(rows: slice, columns: slice) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, valid = scene.read(rows, columns)
        return torch.from_numpy(pixels), torch.from_numpy(np.ascontiguousarray(valid))

    for part, columns in panels:
        own = slice(part.start - columns[0].start, part.stop - columns[0].start)
        for strip in blend(predictor, read, rows, columns, predictor.batch_size, progress.update):
            pixels = strip.pixels[..., own].numpy()
            if strip.logits is None:
                classes = np.full(pixels.shape[1:], NODATA, np.uint8)
            else:
                classes = best_class(strip.logits[..., own]).contiguous().numpy()
                if strip.valid is not None:
                    classes[~strip.valid[:, own].numpy()] = NODATA
            yield strip.rows.start, part.start, pixels, classes
