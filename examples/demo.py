"""Train a small ResNet, patch it, check that its predictions are unchanged, fine-tune it, and time it.

With no --data it draws synthetic leaves, so it needs no download.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from common.flags import count, run_script, script_needs
from torch import Tensor, nn

import seafec

# The literal layers live in tests/. It goes first because Ultralytics installs a package of that name.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

with script_needs("examples"):
    import pandas as pd
    import timm
    from classification.classifier import Classifier, scores
    from classification.leaves import write_leaves
    from classification.photos import Photos, find_photos
    from classification.training import fit, predict
    from common.cost import ms_in_turns
    from matplotlib.figure import Figure

    from seafec.data.folders import ClassFolders, read_class_folders
    from seafec.data.splits import Split, split
    from tests.twins import literal_model

SEED, BATCH_SIZE, MOST_PHOTOS = 0, 32, 2500
SMALL_RESNET: dict[str, Any] = {"layers": (1, 1, 1, 1), "channels": (32, 48, 64, 96), "zero_init_last": False}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, help="your own folder of classes")
    parser.add_argument("--epochs", type=count, default=4, help="before the patch, and again after it")
    parser.add_argument("--image-size", type=count, default=64, help="side in pixels")
    parser.add_argument("--leaves", type=count, default=300, help="synthetic photos in each class")
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="the figure goes here")
    return parser.parse_args(argv)


def sample(folders: ClassFolders) -> tuple[ClassFolders, Split]:
    """At most about MOST_PHOTOS, in the same proportions, so that a large folder takes no longer."""
    share = min(MOST_PHOTOS / len(folders.paths), 1)
    kept: list[int] = []
    parts = []
    for part in folders.split(SEED):
        if share < 1 and len(part) > 1:
            chosen = split(len(part), SEED, (share, 1 - share, 0), labels=[folders.labels[index] for index in part])
            part = [part[index] for index in chosen.train]
        parts.append(list(range(len(kept), len(kept) + len(part))))
        kept += part
    paths, labels = [folders.paths[index] for index in kept], [folders.labels[index] for index in kept]
    return ClassFolders(folders.classes, paths, labels, None, []), Split(*parts)


def train(network: nn.Module, photos: Photos, parts: Split, epochs: int, lr: float, folder: Path) -> None:
    recipe = argparse.Namespace(epochs=epochs, lr=lr, batch_size=BATCH_SIZE, schedule="cosine", workers=0)
    vars(recipe).update(bf16=False, weight_decay=0.0, new_lr_mult=1, new_decay_mult=1)
    fit(Classifier(network, SEED), photos, parts, SEED, folder, recipe)


def time_networks(networks: dict[str, nn.Module], batch: Tensor, labels: Tensor) -> pd.DataFrame:
    """Milliseconds for a batch, with the networks taking turns so that all meet the same load."""

    def call(network: nn.Module) -> None:
        with torch.set_grad_enabled(network.training):
            logits = network(batch)
        if network.training:
            F.cross_entropy(logits, labels).backward()

    columns = {}
    for column, training in (("inference, ms", False), ("training step, ms", True)):
        calls = {name: partial(call, copy.deepcopy(network).train(training)) for name, network in networks.items()}
        columns[column] = ms_in_turns(calls, 0.15, batch.device)
    return pd.DataFrame(columns)


def plot(table: pd.DataFrame, photos: Photos, title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    top, bottom = figure.subfigures(2, squeeze=False)[:, 0]
    classes = photos.folders.classes[:5]
    for label, axes in enumerate(top.subplots(1, len(classes))):
        axes.imshow(photos[photos.folders.labels.index(label)][0].permute(1, 2, 0).numpy())
        axes.set_title(classes[label], size=8, parse_math=False)
        axes.axis("off")
    for column, axes in zip(table, bottom.subplots(1, len(table.columns)), strict=True):
        axes.bar_label(axes.bar(table.index, table[column], color=["C7", "C1", "C2"]), fmt="%.1f")
        axes.set_title(column)
        axes.margins(y=0.15)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def demonstrate(args: argparse.Namespace, scratch: Path) -> None:
    if args.data is None:
        write_leaves(scratch / "leaves", args.leaves)
    source = f"Photos from {args.data}" if args.data else "Synthetic leaves (they say nothing about real crops)"
    found = find_photos(args.data, args.out) if args.data else read_class_folders(scratch / "leaves")
    folders, parts = sample(found)
    print(f"{source}: {found}")
    print(f"Using {len(parts.train)} to train, {len(parts.val)} to validate and {len(parts.test)} to test.")
    photos = Photos(folders, args.image_size)

    def held_out(network: nn.Module) -> tuple[Tensor, Tensor]:
        return predict(Classifier(network), photos, parts.test, BATCH_SIZE)

    print("\n1. Train a small stock ResNet.", flush=True)
    torch.manual_seed(SEED)
    stock = timm.create_model("resnet18", num_classes=len(folders.classes), **SMALL_RESNET)
    train(stock, photos, parts, args.epochs, 3e-3, scratch / "stock")

    print("\n2. seafec.patch(model). The first use also compiles the CPU kernels.", flush=True)
    patched = copy.deepcopy(stock)
    print(seafec.patch(patched))
    before, after = held_out(stock)[0], held_out(patched)[0]
    same = (before.argmax(1) == after.argmax(1)).sum()
    print(
        f"{same} of {len(before)} predictions are unchanged. No logit moved by over {(after - before).abs().max():.0e}."
    )

    print("\n3. Fine-tune both for the same number of steps.", flush=True)
    train(stock, photos, parts, args.epochs, 1e-3, scratch / "stock again")
    train(patched, photos, parts, args.epochs, 1e-3, scratch / "SEAFEC")

    print(f"\n4. Score the test photos, and time a batch on {torch.get_num_threads()} CPU threads.", flush=True)
    networks = {"stock": stock, "literal": literal_model(patched), "fused": patched}
    batch, labels = torch.utils.data.default_collate([photos[index] for index in parts.train[:BATCH_SIZE]])
    table = time_networks(networks, Classifier(stock).normalize(batch), labels)
    table.insert(0, "accuracy, %", [scores(*held_out(network))["accuracy"] for network in networks.values()])
    inference, training = (table.loc["literal"] / table.loc["fused"]).iloc[1:]
    plot(table, photos, source, args.out / "demo.png")
    print(
        f"{table.round(1)}\n\n"
        "'literal' is the same SEAFEC model with the same weights, written straight from the paper's equations.\n"
        f"The fused layers run it at {inference:.1f}x that speed in inference, and {training:.1f}x in training.\n"
        "One short run cannot show a gain in accuracy. examples/classify.py compares over seeds, with intervals.\n"
        f"The figure is {args.out / 'demo.png'}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        demonstrate(args, Path(scratch))


if __name__ == "__main__":
    run_script(main)
