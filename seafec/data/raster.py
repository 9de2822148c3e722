"""The one reader of photos and orthomosaics, for training and for prediction."""

import math
import mmap
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seafec.data.bands import RGB, band_name, match_bands, spell_bands
from seafec.extras import needs

with needs("geo"):
    import rasterio
    import rasterio.warp
    import simplejpeg
    import tifffile
    from PIL import Image, ImageOps, PngImagePlugin
    from rasterio._err import CPLE_BaseError
    from rasterio.enums import ColorInterp, MaskFlags
    from rasterio.windows import Window

GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 * 2**20,  # the default is 5% of the machine's memory
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # which reads a truncated file without an error
}
# GDAL cannot read these, or takes a raw file's thumbnail for the photo.
_UNREADABLE = "3fr arw avif cr2 cr3 crw dng exr heic heif hif iiq jxl jxr mos mrw nef nrw orf pcx pef pfm"
UNREADABLE_SUFFIXES = frozenset(f".{name}" for name in f"{_UNREADABLE} psb psd qoi raf raw rw2 srw x3f xcf".split())
WHOLE_PIXELS = 2**26  # the largest JPEG or PNG that is ever held whole
# EXIF orientation -> whether to swap the stored axes, then flip the rows, and the columns, to stand upright.
TURNS = {"2": "001", "3": "011", "4": "010", "5": "100", "6": "101", "7": "111", "8": "110"}
_ORIENTATION, _GEOCENTRIC = 0x0112, "EPSG:4978"
_RGBA = [ColorInterp[name] for name in (*RGB, "alpha")]
_FILTERS = threading.Lock()  # threads share the warning filters


@contextmanager
def open_raster(path: str | os.PathLike[str], nodata: float | str | None = None) -> Iterator["Raster"]:
    """`nodata` is a value that marks missing pixels, besides any that the file names. "none" says there is none."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"{path} is a folder. Name the images in it." if path.is_dir() else f"{path} does not exist.")
    if path.suffix.lower() in UNREADABLE_SUFFIXES:
        raise ValueError(f"{path} cannot be read: seafec has no decoder for it. Convert it to JPEG, PNG or TIFF.")
    with rasterio.Env(**GDAL_OPTIONS), ExitStack() as files:
        with _reading(path):
            try:
                dataset = files.enter_context(_open(path.absolute()))
            except rasterio.errors.RasterioIOError:
                if path.suffix.lower() != ".bmp":  # whose later headers, as of 32 bits, GDAL does not know
                    raise
                dataset = files.enter_context(_from_pillow(path, {}))
            # GDAL misreads animations, and alpha beside grey or a palette in these.
            if dataset.driver in ("GIF", "TGA", "WEBP") or ColorInterp.palette in dataset.colorinterp[:-1]:
                dataset = files.enter_context(_from_pillow(path, _georeference(dataset)))
            raster = Raster(path, dataset, nodata)
        yield raster


def _open(*args: Any, **options: Any) -> Any:
    with _FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        return rasterio.open(*args, **options)


def _from_pillow(path: Path, georeference: dict[str, Any]) -> Any:
    with Image.open(path) as stored:
        image = (stored if georeference else ImageOps.exif_transpose(stored)).convert("RGBA")
    dataset = _open("", "w+", "MEM", *image.size, 4, dtype="uint8", **georeference)
    dataset.write(np.asarray(image).transpose(2, 0, 1))
    dataset.colorinterp = _RGBA
    return dataset


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, CPLE_BaseError, tifffile.TiffFileError, Image.DecompressionBombError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"{path} cannot be read: it is truncated, damaged or not an image ({cause}).") from error


class Raster:
    """An open image. Photos stand as a viewer shows them, and maps as they are stored.

    Attributes:
        names: The name of each band, or "", by its number from 1. Transparency is left out.
        bands: The numbers of the bands that `read` returns. All of them, until `choose` is called.
    """

    def __init__(self, path: Path, dataset: Any, nodata: float | str | None) -> None:
        self.path, self.dataset, self.dtype = path, dataset, dataset.dtypes[0]
        self.georeference = _georeference(dataset)
        self.swap, self.flip_rows, self.flip_columns = map(int, TURNS.get(self._orientation(), "000"))
        self.turned = bool(self.swap or self.flip_rows or self.flip_columns)
        self.height, self.width = dataset.shape[::-1] if self.swap else dataset.shape
        if dataset.subdatasets and dataset.driver == "GTiff":
            with tifffile.TiffFile(path) as tiff:  # a later page that is smaller is a thumbnail
                if sum(page.shape == tiff.pages[0].shape for page in tiff.pages) > 1:
                    raise ValueError(f"{path} has several pages. Save them as the bands of one (gdal_merge -separate).")

        self.palette, kinds, texts = None, dataset.colorinterp, dataset.descriptions
        missing = dataset.tags().get("NODATA_VALUES", "").split() or dataset.nodatavals
        if kinds == (ColorInterp.palette,):  # whose alpha already stands for the nodata index
            self.palette = np.array(list(dataset.colormap(1).values()), np.uint8).T
            self.dtype, kinds, texts, missing = "uint8", _RGBA, [""] * 4, [None] * 4
        self.count = len(kinds)
        self.missing = [[float(value) for value in missing]] if None not in missing else []
        if nodata not in (None, "none"):
            if not re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|nan", str(nodata), re.IGNORECASE):
                raise ValueError(f"--nodata takes a number or 'none', not {nodata!r}.")
            self.missing.append([float(str(nodata))] * self.count)
        self.blank_is_ground = nodata == "none"

        names = [band_name(text) for text in texts]
        if not set(names) - {"", "alpha"}:
            names = [band_name(kind.name) for kind in kinds]
        names = [name or "alpha" * (kind == ColorInterp.alpha) for name, kind in zip(names, kinds, strict=True)]
        self.alpha = [band for band, name in enumerate(names, 1) if name == "alpha" and self._is_transparency(band)]
        self.names = {band: "" if n == "alpha" else n for band, n in enumerate(names, 1) if band not in self.alpha}
        self.bands = list(self.names)

    def _orientation(self) -> str:
        """GDAL reports it for JPEG alone."""
        driver = None if self.georeference else self.dataset.driver
        if driver == "JPEG":
            return self.dataset.tags().get("EXIF_Orientation", "").strip()
        if driver == "GTiff":
            with tifffile.TiffFile(self.path) as tiff:
                return str(int(tiff.pages.first.tags.valueof(_ORIENTATION, 1)))
        if driver != "PNG":
            return ""
        with PngImagePlugin.PngImageFile(self.path) as image:
            # Pillow decodes a whole PNG to see whether the tag follows the pixels, so look for it first.
            late = math.prod(image.size) <= WHOLE_PIXELS and b"eXIf" in self.path.read_bytes()
            return str((image.getexif() if late else Image.Image.getexif(image)).get(_ORIENTATION))

    def _is_transparency(self, band: int) -> bool:
        """GDAL tags any fourth 8-bit band alpha, near infrared too. Transparency is mostly clear or opaque."""
        if self.palette is not None:
            return True
        sample = self.dataset.read(band, out_shape=(min(self.dataset.height, 64), min(self.dataset.width, 256)))
        return not sample.any() or (sample[sample > 0] >= 0.98 * sample.max()).mean() > 0.5

    @cached_property
    def decoded(self) -> np.ndarray | None:
        return _decode_jpeg(self.path, self.dataset) if self.dataset.driver == "JPEG" else None

    def choose(self, wanted: Sequence[str], dtype: str, numbers: Sequence[int] | None = None) -> None:
        """Read the bands with these names, or else with these numbers, and refuse another pixel type."""
        if numbers:
            if len(numbers) != len(wanted) or not 1 <= min(numbers) <= max(numbers) <= self.count:
                raise ValueError(f"--bands must list {len(wanted)} bands of {self.path}, from 1 to {self.count}.")
            self.bands, self.alpha = list(numbers), [band for band in self.alpha if band not in numbers]
        elif (places := match_bands(list(self.names.values()), wanted)) is not None:
            self.bands = [list(self.names)[place] for place in places]
        else:
            found = spell_bands(list(self.names.values())) + " besides alpha" * bool(self.alpha)
            advice = " Name them in the file, or give `seafec segment` --bands." * (self.count >= len(wanted))
            raise ValueError(f"{self.path} has {found}, and the model takes {spell_bands(wanted)}.{advice}")
        if self.dtype != dtype:
            raise ValueError(
                f"{self.path} has the wrong bit depth: it is {self.dtype}, and the model takes {dtype}. "
                "Convert it first (gdal_translate -ot, -scale)."
            )

    def read(self, rows: slice = slice(None), columns: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """The pixels `(C, h, w)` in the file's own type, and which of them hold data."""
        spans = []
        for part, length, flip in (rows, self.height, self.flip_rows), (columns, self.width, self.flip_columns):
            start, stop, _ = part.indices(length)
            spans.append((length - stop, length - start) if flip else (start, stop))
        with _reading(self.path):
            pixels, valid = self._read_stored(Window.from_slices(*(spans[::-1] if self.swap else spans)))
        return self._upright(pixels), self._upright(valid)

    def _upright(self, array: np.ndarray) -> np.ndarray:
        array = array.swapaxes(-2, -1) if self.swap else array
        flips = (-2,) * self.flip_rows + (-1,) * self.flip_columns
        return np.flip(array, flips).copy() if flips else array

    def _read_stored(self, window: Any, shape: tuple[int, int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        dataset, place = self.dataset, {"window": window, "out_shape": shape}
        # One or two bands cannot tell a shadow from a gap, so others are asked too.
        others = [band for band in self.names if band not in self.bands][: max(3 - len(self.bands), 0)]
        bands = self.bands + others * bool(self.missing)
        numbers = np.array(bands + self.alpha)
        if self.palette is not None:
            data = self.palette[numbers - 1].take(dataset.read(1, **place), axis=1, mode="clip")
        elif self.decoded is not None and shape is None:
            data = self.decoded[(slice(None), *window.toslices())]
            data = data if bands == list(self.names) else data[numbers - 1]
        else:
            data = dataset.read(numbers.tolist(), **place)
        pixels, valid = data[: len(self.bands)], data[len(bands) :].all(0)

        # Masks that are stored beside the bands. Those that GDAL derives are quicker to work out from the pixels.
        flags = dataset.mask_flag_enums
        if masked := [1] if flags[0] == [MaskFlags.per_dataset] else [b for b in bands if flags[b - 1 : b] == ([],)]:
            valid &= dataset.read_masks(masked, **place).all(0)
        for values in self.missing:
            hits = [_equals(plane, values[band - 1]) for plane, band in zip(data, bands, strict=False)]
            # Shadows and glare reach either end of the range in single bands. A marker such as -10000 spoils the pixel.
            valid &= ~(np.all(hits, 0) if 0 <= values[0] <= 65535 or values[0] == 2**32 - 1 else np.any(hits, 0))
        if pixels.dtype.kind == "f":
            valid &= np.isfinite(pixels).all(0)
        return pixels, valid

    def check_whole(self) -> None:
        """Refuse, before hours are spent on it, a truncated file or one whose surround is blank but not marked so."""
        ends = slice(16), slice(-16, None)
        corners = [self.read(rows, columns) for rows in ends for columns in ends]
        flat = {pixels.item(0) for pixels, valid in corners if valid.all() and (pixels == pixels.item(0)).all()}
        blanks = [value for value in flat if not 0 < value < 65535 or value in (1, 255, 1023, 4095, 16383, 32767)]
        for value in [] if self.blank_is_ground else blanks:
            with _reading(self.path):
                pixels, valid = self._read_stored(Window(0, 0, self.dataset.width, self.dataset.height), (64, 64))
            share = ((pixels == value).all(0) & valid).mean()
            # A photo may have a burnt-out corner, but no ground gives a value such as -10000.
            if share > (0.02 if self.georeference else 0.2) or not 0 <= value <= 65535:
                raise ValueError(
                    f"{share:.1%} of {self.path} is {value:g} in every band, and is not marked as missing. "
                    f"Give --nodata={value:.10g} if that is a blank surround, or --nodata=none if it is ground."
                )

    @cached_property
    def ground_steps(self) -> np.ndarray | None:
        """One column and one row from the central pixel, as vectors in metres. Degrees or Web Mercator hide these."""
        crs, transform = self.georeference.get("crs"), self.georeference.get("transform")
        if not (crs and transform and (crs.is_projected or crs.is_geographic)):
            return None
        row, column = self.height // 2, self.width // 2
        x, y = rasterio.transform.xy(transform, [row, row, row + 1], [column, column + 1, column])
        try:
            points = np.array(rasterio.warp.transform(crs, _GEOCENTRIC, x, y, [0] * 3)).T
        except CPLE_BaseError:  # coordinates that are not on Earth
            return None
        return points[1:] - points[0] if np.isfinite(points).all() else None

    @property
    def pixel_area(self) -> float | None:
        return None if self.ground_steps is None else float(np.linalg.norm(np.cross(*self.ground_steps)))

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """Width and height in metres. Where the map's own are within 0.5% of the ground's, as in UTM, they are used."""
        if self.ground_steps is None:
            return None
        ground, own = np.linalg.norm(self.ground_steps, axis=1), self.dataset.res
        width, height = map(float, own if np.allclose(own, ground, rtol=0.005, atol=0) else ground)
        return width, height

    @property
    def resolution(self) -> float | None:
        """Metres a pixel."""
        return self.pixel_size and math.sqrt(math.prod(self.pixel_size))


def _equals(plane: np.ndarray, value: float) -> np.ndarray:
    if plane.dtype.kind == "f":  # a tag's text seldom holds every digit of -3.4028235e38
        return np.isclose(plane, np.float64(value), rtol=1e-5, atol=0) if abs(value) > 1e30 else plane == value
    return plane == (int(value) if float(value).is_integer() else value)  # an int compares many times faster


def _decode_jpeg(path: Path, dataset: Any) -> np.ndarray | None:
    """The pixels, or None to leave them to GDAL, which is slower and fills a damaged file's gaps in silence."""
    whole = dataset.width * dataset.height <= WHOLE_PIXELS
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            colours = "GRAY" if dataset.count == 1 else "RGB"
            pixels = simplejpeg.decode_jpeg(data, colours, **{} if whole else {"min_height": 1, "min_width": 1})
            return pixels.transpose(2, 0, 1) if whole else None
        except ValueError as error:
            # Some cameras write odd headers or a few bytes of padding. Their files must still end after the last scan.
            damaged = re.search(r"Premature|Corrupt(?! JPEG data: \d\d? extraneous)", str(error))
            if damaged or data.find(b"\xff\xd9", data.rfind(b"\xff\xda")) < 0:
                raise OSError(error) from None
    return None


def _georeference(dataset: Any) -> dict[str, Any]:
    """The arguments that put a new file in the same place. Empty for a plain photo."""
    points, points_crs = dataset.gcps
    transform = None if dataset.transform.is_identity else dataset.transform
    found = {"crs": dataset.crs or points_crs, "transform": transform, "gcps": points, "rpcs": dataset.rpcs}
    return {name: value for name, value in found.items() if value}
