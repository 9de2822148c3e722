"""Does SEAFEC help a YOLO find your lesions or weeds? The paper's detection recipe, on Ultralytics' own trainer."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from common import flags
from common.variants import apply_variant, patch_arguments

with flags.script_needs("ultralytics,examples"):
    from common.copies import count_copies, describe_copies
    from common.cost import measure_cost
    from common.processes import world_size
    from common.sweep import Run, sweep
    from detection.dataset import Dataset, Parts, lay_out, read_dataset
    from detection.figures import plot_predictions
    from detection.trainer import keep_threads, trainer_class
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg, parse_key_value_pair

    from seafec.integrations.ultralytics import write_config
    from seafec.integrations.ultralytics.places import PLACEMENTS

LEAST_MAP50 = 0.01  # below it, a detector counts as having learned nothing
RECIPE = {"optimizer": "SGD", "momentum": 0.937, "weight_decay": 5e-4, "deterministic": True, "cache": "ram"}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.make_parser(
        __doc__, epochs=300, image_size=640, batch_size=16, lr=5e-3, scales=[3, 7, 11], out=Path("runs/detect")
    )
    add = parser.add_argument_group("detection").add_argument
    add("--data", type=Path, required=True, help="a YOLO data.yaml")
    add("--placement", choices=PLACEMENTS, default="blocks", help="where the layers go")
    add("--val-every", type=flags.count, default=1, help="epochs between validations")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="other Ultralytics settings, such as mosaic=0")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--model", default="yolo11n", help="the detector to train from scratch: yolo11n, yolov8n...")
    add("--weights", type=Path, help="a stock detector's .pt file to fine-tune")
    return parser.parse_args(argv)


def training_settings(args: argparse.Namespace, run: Run, data: Path) -> dict[str, Any]:
    fixed = {
        "data": str(data),
        "epochs": max(round(args.epochs), 1),  # Ultralytics cannot shorten an epoch and still use every photo
        "imgsz": args.image_size,
        "batch": args.batch_size,
        "lr0": args.lr,
        "device": args.device,
        "workers": args.workers,
        "seed": run.seed,
        "patience": 0,  # every variant gets the whole budget
        "project": str(run.folder.parent.absolute()),
        "name": run.name,
        "exist_ok": True,
    }
    if malformed := [pair for pair in args.set if "=" not in pair]:
        raise ValueError(f"--set takes KEY=VALUE, not {malformed[0]}")
    chosen = dict(map(parse_key_value_pair, args.set))
    if taken := chosen.keys() & {*fixed, "model", "pretrained", "resume", "split", "val", "save", "save_dir"}:
        raise ValueError(f"--set cannot change {', '.join(sorted(taken))}, which this script and its flags decide.")
    try:
        get_cfg(overrides=chosen)
    except (SyntaxError, TypeError) as error:
        raise ValueError(f"--set: {str(error).splitlines()[0]}") from error
    return RECIPE | chosen | fixed


def build_model(args: argparse.Namespace, run: Run) -> Any:
    arguments = patch_arguments(run.variant, args)
    if args.weights:
        model = YOLO(args.weights)
        apply_variant(model, run.variant, args, args.placement)
    elif arguments:
        model = YOLO(write_config(args.model, run.folder / "model.yaml", placement=args.placement, **arguments))
    else:
        model = YOLO(f"{args.model}.yaml")
    if model.task != "detect":
        raise ValueError(f"{args.weights or args.model} is a model to {model.task}, and this script detects.")
    return model


def split_for(run: Run, args: argparse.Namespace, dataset: Dataset) -> tuple[Parts, str]:
    """The parts that this run may see, and the name of the one that it is scored on."""
    parts = dataset.split(run.seed, args.folds, run.fold)
    if args.val_only or "test" not in parts:
        return {part: parts[part] for part in ("train", "val")}, "val"
    return parts, "test"


def train(args: argparse.Namespace, dataset: Dataset, run: Run) -> dict[str, Any]:
    parts, scored = split_for(run, args, dataset)
    with tempfile.TemporaryDirectory() as scratch:
        settings = training_settings(args, run, lay_out(dataset, parts, Path(scratch)))
        model = build_model(args, run)
        model.train(trainer=trainer_class(args), **settings)
        # Validation picks the best epoch, so a score on those same photos takes the last one.
        shutil.copyfile(model.trainer.best if scored == "test" else model.trainer.last, run.folder / "model.pt")
        final: Any = YOLO(run.folder / "model.pt")
        device = args.device.partition(",")[0]
        shared = ("data", "imgsz", "batch", "workers", "project", "plots", "classes", "single_cls")
        scoring = {key: settings[key] for key in shared if key in settings}
        boxes = final.val(split=scored, device=device, name=f"{run.name}/{scored}", **scoring).box
    scores = {"map50": boxes.map50, "map50_95": boxes.map, "precision": boxes.mp, "recall": boxes.mr}
    percent = {name: 100 * float(score) for name, score in scores.items()}
    loss = sum(value for name, value in final.ckpt["train_metrics"].items() if name.startswith("val/"))
    cost = measure_cost(load_network(args, run), args.image_size)
    learned = bool(boxes.map50 >= LEAST_MAP50)
    return {"epochs": settings["epochs"], "split": scored, **percent, "val_loss": loss, "learned": learned, **cost}


def load_network(args: argparse.Namespace, run: Run) -> Any:
    network: Any = YOLO(run.folder / "model.pt").model
    device = args.device.partition(",")[0]
    return network.fuse(verbose=False).to(f"cuda:{device}" if device.isdigit() else device)


def draw(args: argparse.Namespace, dataset: Dataset, runs: list[Run]) -> None:
    paired = [run for run in runs if (run.seed, run.fold) == (runs[0].seed, runs[0].fold)]
    parts, scored = split_for(runs[0], args, dataset)
    weights = {run.variant: run.folder / "model.pt" for run in paired}
    plot_predictions(parts[scored], dataset, weights, args.image_size, args.out / "predictions.png")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    if world_size() > 1:
        raise ValueError("Ultralytics starts its own processes: run without torchrun, and pass --device 0,1.")
    if args.image_size % 32 or args.image_size < 64:
        raise ValueError(f"--image-size must be a multiple of 32, from 64 up, not {args.image_size}.")
    if args.weights and not (args.weights.is_file() and args.weights.suffix == ".pt"):
        raise FileNotFoundError(f"--weights must be a .pt file that exists, not {args.weights}.")
    dataset = read_dataset(args.data, args.likeness)
    print(f"{len(dataset.photos)} photos{describe_copies(dataset.copies)}")
    keep_threads()
    sweep(
        args,
        partial(train, dataset=dataset),
        partial(load_network, args),
        data=dataset.files,
        copies=count_copies(dataset.copies),
        metrics=["map50"],
        figures=partial(draw, args, dataset),
    )


if __name__ == "__main__":
    flags.run_script(main)
