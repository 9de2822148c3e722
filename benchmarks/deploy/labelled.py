"""Photos with masks, for scoring an ONNX segmenter."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_jaccard_index

from seafec.data.images import read_photo
from seafec.data.masks import IGNORE, read_masks
from seafec.deploy import SegmenterInfo


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an ONNX file from examples/segment.py")
    parser.add_argument("--images", type=Path, required=True, help="photos that the model has not seen")
    parser.add_argument("--masks", type=Path, required=True, help="their masks, in the model's colours")
    return parser


def load_photo(path: Path) -> Tensor:
    return torch.tensor(read_photo(path)).permute(2, 0, 1)


def load_labelled(args: argparse.Namespace, info: SegmenterInfo) -> tuple[list[Tensor], list[Tensor]]:
    colours = [
        f"{name}={red},{green},{blue}" for name, (red, green, blue) in zip(info.classes, info.colours, strict=True)
    ]
    found = read_masks(args.images, args.masks, colours)
    masks = [torch.tensor(found.legend.read(pair.mask)) for pair in found.pairs]
    return [load_photo(pair.photo) for pair in found.pairs], masks


def flat(maps: list[Tensor]) -> Tensor:
    return torch.cat([one.flatten() for one in maps])


def miou(maps: list[Tensor], masks: list[Tensor], info: SegmenterInfo) -> float:
    """In percent, over all pixels together."""
    return 100 * float(multiclass_jaccard_index(flat(maps), flat(masks).long(), len(info.classes), "macro", IGNORE))
