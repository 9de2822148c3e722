"""Read a photo or an orthomosaic window by window, as the bands that a model takes."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seafec.deploy.info import SegmenterInfo
from seafec.extras import needs

with needs("geo"):
    import rasterio
    from rasterio.enums import ColorInterp, MaskFlags
    from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
    from rasterio.windows import Window

GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 * 2**20,  # the default is 5% of the machine's memory
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # which reads a truncated file without an error
}
RGB = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
DEPTHS = {"uint8": "8-bit", "uint16": "16-bit", "int16": "signed 16-bit", "float32": "32-bit float"}
# EXIF orientation -> whether to swap the stored axes, then flip the rows, and the columns, to stand upright.
TURNS = {"2": "001", "3": "011", "4": "010", "5": "100", "6": "101", "7": "111", "8": "110"}


@contextmanager
def open_scene(path: Path, info: SegmenterInfo, bands: Sequence[int] | None = None) -> Iterator["Scene"]:
    if not path.is_file():
        raise ValueError(f"{path} is a folder. Name the images in it." if path.is_dir() else f"{path} does not exist.")
    with rasterio.Env(**GDAL_OPTIONS), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with reading(path):
            dataset = rasterio.open(path)
        with dataset:
            yield Scene(dataset, info, bands)


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except RasterioIOError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"{path} is truncated, damaged or not an image. GDAL says: {cause}") from error


class Scene:
    """An open image that suits the model. Photos stand as a viewer shows them, and maps as they are stored."""

    def __init__(self, dataset: Any, info: SegmenterInfo, bands: Sequence[int] | None) -> None:
        self.dataset = dataset
        self.georeference = georeference_of(dataset)
        orientation = "1" if self.georeference else dataset.tags().get("EXIF_Orientation")
        self.swap, self.flip_rows, self.flip_columns = map(int, TURNS.get(orientation, "000"))
        self.height, self.width = dataset.shape[::-1] if self.swap else dataset.shape

        self.palette = None
        kinds = list(dataset.colorinterp)
        if kinds == [ColorInterp.palette]:
            colours = dataset.colormap(1)
            self.palette = np.array([colours[index] for index in range(len(colours))], np.uint8).T
            kinds = [*RGB, ColorInterp.alpha]
        self.bands = self.choose_bands(kinds, info.bands, bands)
        self.alpha = [
            band for band, kind in enumerate(kinds, 1) if kind == ColorInterp.alpha and band not in self.bands
        ]

        dtype = dataset.dtypes[0]
        if dtype != info.dtype:
            raise ValueError(
                f"{dataset.name} has the wrong bit depth: it is {DEPTHS.get(dtype, dtype)}, and the model was trained "
                f"on {DEPTHS.get(info.dtype, info.dtype)} images. Convert it first (gdal_translate -ot, -scale)."
            )
        # A truncated file should fail now, and not hours into the run.
        self.read_stored(Window(dataset.width - 1, dataset.height - 1, 1, 1))

    def choose_bands(self, kinds: list[Any], count: int, asked: Sequence[int] | None) -> list[int]:
        name = self.dataset.name
        if asked:
            if len(asked) != count or not 1 <= min(asked) <= max(asked) <= len(kinds):
                raise ValueError(f"--bands must list {count} of the bands of {name}, from 1 to {len(kinds)}.")
            return list(asked)
        bands = [band for band, kind in enumerate(kinds, 1) if kind != ColorInterp.alpha]
        if len(bands) < count == len(kinds) and self.palette is None and not self.last_band_is_a_mask():
            return list(range(1, count + 1))  # GDAL labels any fourth 8-bit band alpha, near infrared too
        if len(bands) != count:
            found = f"{len(bands)} band{'s' * (len(bands) != 1)}{' besides alpha' * (len(bands) < len(kinds))}"
            advice = " Choose them with --bands." if len(kinds) >= count else ""
            raise ValueError(f"{name} has {found}, and the model takes {count}.{advice}")
        if {kinds[band - 1] for band in bands} == set(RGB):
            return [kinds.index(kind) + 1 for kind in RGB]
        return bands

    def last_band_is_a_mask(self) -> bool:
        """Transparency is mostly one value, opaque, wherever it is not zero."""
        with reading(self.dataset.name):
            sample = self.dataset.read(self.dataset.count, out_shape=(256, 256))
        return not sample.any() or (sample[sample > 0] == sample.max()).mean() > 0.5

    def read(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """The pixels `(C, h, w)`, and which of them hold data."""
        if self.flip_rows:
            rows = slice(self.height - rows.stop, self.height - rows.start)
        if self.flip_columns:
            columns = slice(self.width - columns.stop, self.width - columns.start)
        pixels, valid = self.read_stored(Window.from_slices(*((columns, rows) if self.swap else (rows, columns))))
        return self.upright(pixels), self.upright(valid)

    def upright(self, array: np.ndarray) -> Tensor:
        array = array.swapaxes(-2, -1) if self.swap else array
        flips = (-2,) * self.flip_rows + (-1,) * self.flip_columns
        return torch.from_numpy(np.flip(array, flips).copy() if flips else array)

    def read_stored(self, window: Any) -> tuple[np.ndarray, np.ndarray]:
        dataset, bands = self.dataset, self.bands + self.alpha
        with reading(dataset.name):
            if self.palette is None:
                data = dataset.read(bands, window=window)
            else:
                data = self.palette[np.array(bands) - 1].take(dataset.read(1, window=window), axis=1, mode="clip")
            pixels, valid = data[: len(self.bands)], data[len(self.bands) :].all(0)
            if dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:  # a mask stored beside the bands
                valid &= dataset.read_masks(1, window=window) > 0
        if self.palette is None and dataset.nodata is not None:
            # A plain int is compared in the pixels' own type, many times faster than a float.
            missing = pixels == (dataset.nodata if pixels.dtype.kind == "f" else int(dataset.nodata))
            # Shadows and glare reach 0 or 255 in single bands. A marker such as -10000 spoils the whole pixel.
            valid &= ~(missing.all(0) if dataset.nodata in (0, 255) else missing.any(0))
        if pixels.dtype.kind == "f":
            valid &= np.isfinite(pixels).all(0)
        return pixels, valid


def georeference_of(dataset: Any) -> dict[str, Any]:
    """The arguments that put a new file in the same place. Empty for a plain photo."""
    points, points_crs = dataset.gcps
    found = {
        "crs": dataset.crs or points_crs,
        "transform": None if dataset.transform.is_identity else dataset.transform,
        "gcps": points,
        "rpcs": dataset.rpcs,
    }
    return {name: value for name, value in found.items() if value}
