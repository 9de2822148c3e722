"""segment.py's command line. Its defaults come from the chosen model's config."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import timm
from common.flags import count, make_parser, number, positive
from common.variants import VARIANTS

from segmentation.recipes import MSEA_VARIANTS, RECIPES, load_recipe


def parse_flags(description: str | None, argv: Sequence[str] | None) -> argparse.Namespace:
    chooser = argparse.ArgumentParser(add_help=False)
    chooser.add_argument("--model", choices=list(RECIPES), default="deeplabv3")
    model = chooser.parse_known_args(argv)[0].model
    recipe, deeplab = load_recipe(model), model == "deeplabv3"
    parser = make_parser(
        description,
        variants=tuple(VARIANTS if deeplab else MSEA_VARIANTS),
        epochs=recipe.train_cfg.max_epochs,
        image_size=recipe.model.test_cfg.crop_size[0],
        batch_size=recipe.train_dataloader.batch_size,
        lr=recipe.optim_wrapper.optimizer.lr,
        out=Path("runs", model),
        **({"alpha": recipe.model.patch.alpha, "scales": list(recipe.model.patch.scales)} if deeplab else {}),
    )
    parser.add_argument("--model", choices=list(RECIPES), default=model, help="with --help, lists that model's flags")

    add = parser.add_argument_group("data").add_argument
    add("--images", type=Path, required=True, help="a mosaic, or photos; subfolders train, val and test are the split")
    add("--masks", type=Path, required=True, help="masks; COCO, LabelMe or YOLO polygons; or a mosaic's GIS layer")
    add("--classes", nargs="+", metavar="NAME=LABEL", help="soil=0 weed=255,0,0; for polygons, soil weed=dock+thistle")
    add("--weeds", nargs="+", metavar="NAME", help="the classes that are weeds, if none is called weed")
    add("--against-rest", action="store_true", help="merge the classes into weed and the rest")
    add("--snap", action="store_true", help="give each pixel of a blurred or JPEG mask the nearest named colour")
    add("--split", type=Path, help="a folder with train.txt, test.txt and maybe val.txt, which name one photo a line")
    add("--group", metavar="REGEX", help=r"photos whose paths give the same match stay in one split, such as 'GX\d+'")
    add("--scale", type=positive, default=1.0, help="resize photos by this factor; masks are scored at full size")
    add("--resolution", type=positive, metavar="METRES", help="a pixel's size on the ground, if the photos do not say")

    add = parser.add_argument_group("an orthomosaic").add_argument
    add("--class-field", metavar="NAME", help="the polygons' attribute that holds their class")
    add("--area", type=Path, help="a GIS layer with the outline of what was labelled, or 'all'")
    add("--nodata", metavar="VALUE", help="the value of a blank surround that the file does not mark; or 'none'")
    add("--block", type=positive, metavar="METRES", help="the side of the blocks of ground that the split keeps whole")

    add = parser.add_argument_group("recipe").add_argument
    add("--loss", choices=["dice-focal", "cross-entropy"], help="by default, dice-focal for two-class msea-net only")
    add("--optimizer", choices=["sgd", "adam"], default=recipe.optim_wrapper.optimizer.type.lower(), help="optimiser")
    add("--schedule", choices=["poly", "constant"], default="poly" if deeplab else "constant", help="of the rate")
    add("--bf16", action="store_true", default=None, help="train under bfloat16 autocast")
    add("--val-interval", type=count, default=1, help="epochs between validations")
    patience = 0 if deeplab else recipe.custom_hooks[0].patience
    add("--patience", type=number(int, 0), default=patience, help="stop after this many epochs of no gain; 0 never")
    add("--boundary-tolerance", type=number(int, 0, 100), default=2, help="pixels that an edge may be off by")
    add("--no-onnx", action="store_true", help="do not export model.onnx")
    if deeplab:
        add("--targets", nargs="+", default=[recipe.model.patch.targets], help="aspp, bottlenecks, or name patterns")
        add("--depth", type=int, choices=[18, 50], default=recipe.model.backbone.depth, help="of the ResNet")
    else:
        share = recipe.train_dataloader.dataset.patches.min_weed
        add("--min-weed", type=number(float, 0, 1), default=share, help="the share of weed in a training patch")
        add("--encoder", help="a timm backbone for every variant; unet is then segmentation_models_pytorch's")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--weights", type=Path, help="the backbone's weights (.safetensors or .pth), in place of timm's download")
    start("--scratch", action="store_true", default=False if deeplab else None, help="start from random weights")

    args = parser.parse_args(argv)
    if args.image_size < 32 if deeplab else args.image_size < 64 or args.image_size % 32:
        parser.error("--image-size must be at least 32 for deeplabv3, and 64, 96, 128... for msea-net")
    if not deeplab:
        _check_encoder(parser, args)
    if args.split and (args.folds or args.group):
        parser.error("--split is a finished split, so it goes with neither --folds nor --group")
    if not args.images.is_file() and (args.class_field or args.area or args.block or args.nodata):
        parser.error("--class-field, --area, --nodata and --block are for an orthomosaic, and --images names no file")
    if args.images.is_file() and args.group:
        parser.error("a mosaic is split by --block, not by --group")
    for name in "scales", "pooling", "alpha", "new_lr_mult", "new_decay_mult":
        if not deeplab and getattr(args, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} is for SEAFEC's layers, and msea-net has none")
    return args


def _check_encoder(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.weights and not (args.encoder and args.weights.is_file()):
        parser.error("--weights takes a file, for the backbone that --encoder names")
    if args.encoder and not timm.is_model(args.encoder):
        parser.error(f"timm has no model named {args.encoder!r}")
    if args.encoder and (replaced := [v for v in args.variants if "msca_encoder" in (MSEA_VARIANTS[v] or {})]):
        parser.error(f"{replaced[0]} changes the paper's encoder, which --encoder replaces")
