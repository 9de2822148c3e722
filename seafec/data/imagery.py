"""What a model's images are: their bands, pixel type and statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seafec.data.bands import RGB, band_name, match_bands
from seafec.data.images import as_photo
from seafec.data.raster import open_raster


@dataclass(frozen=True)
class Imagery:
    """The default is ordinary photos, which keep the model's own normalisation. "" is a band without a name."""

    bands: Sequence[str] = RGB
    dtype: str = "uint8"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    @classmethod
    def measure(cls, paths: Sequence[Path]) -> "Imagery":
        """The imagery that loses nothing of these files, with each band's statistics over the pixels that hold data."""
        kinds = []
        for path in paths:
            with open_raster(path) as raster:
                kinds.append((tuple(raster.names.values()), raster.dtype))
        bands, dtype = max(kinds, key=lambda kind: (len(kind[0]), kind[1] == "uint8", any(kind[0])))
        if dtype == "uint8" and match_bands(bands, [""] * 3):
            return cls(RGB if any(bands) else bands)
        counts, means, variances = [], [], []
        for path in paths:
            with open_raster(path) as raster:
                raster.choose(bands, dtype)
                pixels, valid = raster.read()
            if valid.any():
                counts.append(valid.sum())
                means.append([plane[valid].mean(dtype=np.float64) for plane in pixels])
                variances.append([plane[valid].var(dtype=np.float64) for plane in pixels])
        if not counts:
            raise ValueError(f"No training image holds any data, {paths[0]} for one.")
        mean = np.average(means, 0, counts)
        std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
        return cls(bands, dtype, tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist()))

    @property
    def is_photos(self) -> bool:
        return self.dtype == "uint8" and tuple(self.bands) in (RGB, ("",) * 3)

    def read(self, path: str | Path) -> tuple[np.ndarray, np.ndarray]:
        """The pixels `(H, W, C)`, as uint8 or else float32, and which of them hold data."""
        with open_raster(path) as raster:
            if self.is_photos:
                return as_photo(raster)
            raster.choose([band_name(name) for name in self.bands], self.dtype)
            pixels, valid = raster.read()
        pixels[:, ~valid] = 0  # which may be NaN
        return np.ascontiguousarray(pixels.transpose(1, 2, 0), np.uint8 if self.dtype == "uint8" else np.float32), valid
