"""Write synthetic images in any layout."""

import struct
import zlib

import numpy as np
import pyogrio
import rasterio
import rasterio.warp
import shapely
from PIL import Image
from rasterio.transform import Affine

PLACE = {"crs": "EPSG:32632", "transform": Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
# What undoes each EXIF orientation, by Pillow's names.
STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
STORED |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def noise(bands=3, dtype="uint8", shape=(24, 35)):
    pixels = np.random.default_rng(0).integers(1, 255, (bands, *shape))
    return (pixels * {"uint8": 1, "uint16": 257, "float32": 1 / 255}[dtype]).astype(dtype)


def write(path, pixels, names=None, tags=None, **options):
    count, height, width = pixels.shape
    with rasterio.open(path, "w", None, width, height, count, dtype=pixels.dtype, **options) as dataset:
        dataset.write(pixels)
        dataset.update_tags(**tags or {})
        if names:
            dataset.descriptions = names
    return path


def turned(path, pixels, orientation, **options):
    """Store `pixels` turned, with the tag that stands them upright. No library writes that for every depth."""
    if orientation == 1:
        return write(path, pixels, **options)
    order = Image.fromarray(np.arange(pixels[0].size, dtype=np.int32).reshape(pixels.shape[1:]))
    stored = pixels.reshape(len(pixels), -1)[:, np.array(order.transpose(Image.Transpose[STORED[orientation]]))]
    exif = Image.Exif()
    exif[0x0112] = orientation
    if path.suffix == ".webp":
        Image.fromarray(stored.transpose(1, 2, 0)).save(path, exif=exif, lossless=True)
    elif path.suffix == ".png":  # after the pixels, as ImageMagick does
        data, chunk = write(path, stored).read_bytes(), b"eXIf" + exif.tobytes()[6:]
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        path.write_bytes(data[:-12] + chunk + data[-12:])
    else:  # another short tag makes room for it
        data = write(path, stored, tags={"TIFFTAG_RESOLUTIONUNIT": 1}, **options).read_bytes()
        entry = ("<" if data[0] == 73 else ">") + ("HHQH" if 43 in data[2:4] else "HHIH")
        assert struct.pack(entry, 296, 3, 1, 1) in data
        path.write_bytes(data.replace(struct.pack(entry, 296, 3, 1, 1), struct.pack(entry, 274, 3, 1, orientation)))
    return path


def write_layer(path, shapes, crs=PLACE["crs"], layer=None, **fields):
    """Shapes that are given in the pixels of `PLACE`, saved in any coordinate system."""

    def place(points):
        return np.column_stack(rasterio.warp.transform(PLACE["crs"], crs, *PLACE["transform"] * points.T))

    columns = [np.array(values, object if isinstance(values[0], str) else None) for values in fields.values()]
    geometry = shapely.to_wkb(shapely.transform(shapes, place))
    pyogrio.raw.write(path, geometry, columns, list(fields), crs=crs, layer=layer, geometry_type=shapes[0].geom_type)
    return path
