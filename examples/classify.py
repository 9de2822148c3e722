"""Compare stock and SEAFEC classifiers on a folder of classes, with the paper's recipe.

python examples/classify.py --data leaves --variants stock seafec --seeds 0 1 2
"""

import json
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from common.flags import make_parser, number, run_script, script_needs
from torch import nn

import seafec

with script_needs("examples"):
    import onnx  # noqa: F401
    import onnxruntime  # noqa: F401
    import pandas as pd
    import timm
    from classification.branches import branch_effects
    from classification.classifier import Classifier, scores
    from classification.figures import plot_curves, plot_gradcam, save_gradcam
    from classification.lora import add_lora, merge_lora
    from classification.photos import Photos, find_photos
    from classification.training import SCHEDULES, fit, predict
    from common.compare import beats_chance
    from common.copies import copy_groups, count_copies, describe_copies
    from common.cost import measure_cost
    from common.processes import is_main
    from common.sweep import Run, sweep
    from common.variants import VARIANTS, apply_variant
    from timm.utils import ParseKwargs
    from torchmetrics.functional.classification import multiclass_confusion_matrix

LORA, LORA_RANK = "lora", 16


def parse_arguments(argv: Sequence[str] | None = None) -> Namespace:
    recipe = {"epochs": 30, "image_size": 224, "batch_size": 32, "lr": 1e-3, "alpha": 0.6}
    parser = make_parser(__doc__, variants=[*VARIANTS, LORA], out=Path("runs/classify"), **recipe)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a folder of classes, with or without train, val and test folders")
    add("--model", default="resnet18.a1_in1k", help="a convolutional network's name in timm")
    add("--model-kwargs", nargs="+", action=ParseKwargs, metavar="KEY=VALUE", help="timm's options for it")
    add("--freeze", nargs="+", help="name patterns of the parameters not to train")
    add("--frozen", action="store_true", default=None, help="train only the head and what a variant adds")
    add("--targets", nargs="+", help="presets or name patterns of the convs to replace, as in seafec.patch")
    add("--schedule", choices=SCHEDULES, default="plateau", help="how the learning rate falls")
    add("--bf16", action="store_true", default=None, help="train under bfloat16 autocast")
    add("--weight-decay", type=number(float, 0), default=0.0, help="Adam's weight decay")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--scratch", action="store_true", help="start from random weights")
    start("--weights", type=Path, help="the model's pretrained weights, in place of a download")
    args = parser.parse_args(argv)
    if not timm.is_model(args.model):
        parser.error(f"timm has no model named {args.model!r}")
    if args.device[0].isdigit():
        parser.error("--device takes a name such as cuda:0. For several GPUs, launch with torchrun")
    if args.weights and not args.weights.is_file():
        parser.error(f"--weights {args.weights} is not a file")
    return args


def create_model(classes: int, args: Namespace, pretrained: bool) -> nn.Module:
    source, options = {"file": str(args.weights)} if args.weights else None, args.model_kwargs or {}
    try:
        return timm.create_model(args.model, pretrained, pretrained_cfg_overlay=source, num_classes=classes, **options)
    except TypeError as error:
        raise ValueError(f"--model-kwargs does not suit {args.model}: {error}") from error


def build_network(variant: str, classes: int, args: Namespace) -> nn.Module:
    network = create_model(classes, args, pretrained=not args.scratch)
    if args.frozen:
        network.requires_grad_(False)
    apply_variant(network, variant, args, args.targets)
    if variant == LORA:
        add_lora(network, LORA_RANK)
    network.get_classifier().requires_grad_()  # type: ignore[operator]
    parameters = dict(network.named_parameters())
    for pattern in args.freeze or []:
        names = [name for name in parameters if fnmatchcase(name, pattern)]
        if not names and VARIANTS.get(variant):  # a stock model lacks the layers' parameters
            raise ValueError(f"--freeze {pattern} matches no parameter of the {variant} model.")
        for name in names:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ValueError("--freeze leaves nothing to train.")
    return network


def load_network(run: Run, classes: int, args: Namespace) -> nn.Module:
    return seafec.load(create_model(classes, args, pretrained=False), run.folder / "model.safetensors").to(args.device)


def train(run: Run, photos: Photos, args: Namespace) -> dict[str, float]:
    split = photos.folders.split(run.seed, args.folds, run.fold)
    torch.manual_seed(run.seed)
    network = build_network(run.variant, len(photos.folders.classes), args)
    classifier = Classifier(network, run.seed).to(args.device)
    history = pd.DataFrame(fit(classifier, photos, split, run.seed, run.folder, args))
    if not is_main():
        return {}

    merge_lora(network)
    history.to_csv(run.folder / "history.csv", index=False)
    seafec.save(network, run.folder / "model.safetensors")
    (run.folder / "classes.json").write_text(json.dumps(photos.folders.classes), encoding="utf-8")
    if not args.val_only:
        classifier.export(photos.folders.classes, args.image_size, run.folder / "model.onnx")
    scored = split.val if args.val_only else split.test
    save_gradcam(classifier, photos, scored, run)
    logits, labels = predict(classifier, photos, scored, args.batch_size)
    return {
        **scores(logits, labels),
        "learned": beats_chance(multiclass_confusion_matrix(logits.argmax(1), labels, logits.shape[1]).numpy()),
        **measure_cost(network, args.image_size),
        "epoch_seconds": history["seconds"].median(),
        **branch_effects(classifier, photos, split.val, args.batch_size),
    }


def draw(runs: list[Run]) -> None:
    plot_curves(runs, runs[0].out / "curves.png")
    plot_gradcam(runs, runs[0].out / "gradcam.png")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    photos = Photos(find_photos(args.data, args.out), args.image_size)
    groups = copy_groups(photos.folders.paths, args.likeness)
    folders = photos.folders = replace(photos.folders, groups=groups)
    split = folders.split(args.seeds[0], args.folds)
    if is_main():
        print(f"{folders}{describe_copies(groups)}")
        print(f"{len(split.train)} to train, {len(split.val)} to validate, {len(split.test)} to test")
    sweep(
        args,
        partial(train, photos=photos),
        partial(load_network, classes=len(folders.classes), args=args),
        data=folders.paths,
        copies=count_copies(groups),
        metrics=["accuracy"],
        figures=draw,
    )


if __name__ == "__main__":
    run_script(main)
