"""What tiling and nodata cost a model that normalises by its whole input.

    python benchmarks/deploy/tile_borders.py model.onnx --images photos/test --masks masks/test

Every row is scored on the same pixels, those of the tiles without overlap. "Border" is within a sixteenth of a
tile of a cut between them. A tile is weed-free if its mask has no pixel of the --weed class.
"""

from itertools import product

import torch
from labelled import flat, load_labelled, make_parser, miou
from torch import Tensor

from seafec.data.masks import IGNORE
from seafec.deploy import OnnxModel, predict_tiled
from seafec.deploy.tiling import TilePredictor, fill_gaps


def near_cuts(length: int, predictor: TilePredictor) -> Tensor:
    edges = {edge for span in predictor.lay(length) for edge in (span.start, span.stop)} - {0, length}
    return ((torch.arange(length)[:, None] + 0.5 - torch.tensor([*edges])).abs() < predictor.side / 16).any(1)


def cut_tiles(maps: list[Tensor], predictor: TilePredictor) -> list[Tensor]:
    return [
        one[row.start : row.stop, column.start : column.stop]
        for one in maps
        for row, column in product(*map(predictor.lay, one.shape))
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--weed", default="weed", help="the class whose false positives count")
    args = parser.parse_args()
    model = OnnxModel(args.model)
    info, grid = model.info, TilePredictor(model, overlap=0)
    assert info is not None
    photos, masks = load_labelled(args, info)
    weed, truth = info.classes.index(args.weed), flat(masks)
    border = flat([near_cuts(mask.shape[0], grid)[:, None] | near_cuts(mask.shape[1], grid) for mask in masks])
    clean = [not (tile == weed).any() for tile in cut_tiles(masks, grid)]

    print(f"{len(photos)} photos, {len(clean)} tiles, {sum(clean)} of them weed-free. All figures in percent.\n")
    print("| Overlap | mIoU | Wrong at borders | Wrong inside | False weed, pixels | Tiles with over 0.1% |")
    print("|---" * 6 + "|")
    whole = 2 * max(max(mask.shape) for mask in masks)
    for name, tile, overlap in (("0", None, 0), ("0.25", None, 0.25), ("0.5", None, 0.5), ("whole photo", whole, 0)):
        maps = [predict_tiled(model, photo, tile, overlap) for photo in photos]
        wrong = flat(maps) != truth
        errors = [wrong[place & (truth != IGNORE)].float().mean() for place in (border, ~border)]
        false = torch.stack([(one == weed).float().mean() for one in cut_tiles(maps, grid)])[clean]
        shares = " | ".join(f"{100 * share:.2f}" for share in (*errors, false.mean(), (false > 0.001).float().mean()))
        print(f"| {name} | {miou(maps, masks, info):.1f} | {shares} |")

    print("\nOne diagonal half of each photo is hidden, and the other scored.\n\n| Hidden half | mIoU |\n|---|---|")
    halves = [torch.ones_like(mask, dtype=torch.bool).tril() for mask in masks]
    scored = [mask.where(half, IGNORE) for mask, half in zip(masks, halves, strict=True)]
    fills = {
        "left as it is": lambda photo, half: photo,
        "black": lambda photo, half: photo * half,
        "the mean colour": lambda photo, half: photo.where(half, photo[:, half].float().mean(1).byte()[:, None, None]),
        "copies of the rest": fill_gaps,
    }
    for name, fill in fills.items():
        maps = [predict_tiled(model, fill(photo, half)) for photo, half in zip(photos, halves, strict=True)]
        print(f"| {name} | {miou(maps, scored, info):.1f} |")


if __name__ == "__main__":
    main()
