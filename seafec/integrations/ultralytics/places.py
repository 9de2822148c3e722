"""Where the layers go in a YOLO, read from its layer table."""

from typing import Any

from torch import nn
from ultralytics.nn.modules import Bottleneck

Table = dict[str, Any]

BLOCKS = ("C2f", "C3k2")
PLACEMENTS = ("blocks", "two-convs", "deep-strides")


def rows(table: Table) -> list[list[Any]]:
    """`[from, repeats, module, args]` for each layer, numbered as the model numbers them."""
    return table["backbone"] + table["head"]


def placement_rows(table: Table, placement: str) -> list[int]:
    """The backbone's blocks; the strided convs into P2 and out of the neck's finest map; or the backbone's last two."""
    if placement not in PLACEMENTS:
        raise ValueError(f"placement must be one of {', '.join(PLACEMENTS)}, but is {placement!r}")
    neck = len(table["backbone"])
    if placement == "blocks":
        return [index for index, row in enumerate(table["backbone"]) if row[2] in BLOCKS]
    strided = [index for index, row in enumerate(rows(table)) if row[2] == "Conv" and row[3][1:3] == [3, 2]]
    backbone = [index for index in strided if index < neck]
    return backbone[-2:] if placement == "deep-strides" else backbone[1:2] + strided[len(backbone) :][:1]


def row_convs(layers: nn.Sequential, index: int, module: str) -> list[str]:
    """The names in `layers` of the convs that a row of ours replaces: a block's are each bottleneck's first."""
    inside = layers[index].named_modules(prefix=str(index))
    if module in BLOCKS:
        return [f"{name}.cv1.conv" for name, child in inside if isinstance(child, Bottleneck)]
    return [f"{name}.conv" for name, child in inside if "conv" in child._modules]
