"""The command line that every example has."""

import argparse
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from common.variants import CONTROL, VARIANTS
from seafec.extras import MissingExtraError, needs

LIKENESS = 0.95


def number(kind: type, low: float, high: float = math.inf, *, exclusive: bool = False) -> Callable[[str], float]:
    """An argparse type for a finite int or float in a range."""

    def parse(text: str) -> float:
        value = kind(text)
        if not (math.isfinite(value) and low <= value <= high) or (exclusive and value in (low, high)):
            limits = f"above {low}" if exclusive else f"at least {low}"
            if high < math.inf:
                limits += f" and below {high}" if exclusive else f" and at most {high}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its message
    return parse


def device(text: str) -> str:
    """An argparse type for a device that this machine has, or Ultralytics' list of GPUs."""
    if not re.fullmatch(r"\d+(,\d+)*", text):
        try:
            torch.empty(0, device=text)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise argparse.ArgumentTypeError(f"{text} cannot be used: {str(error).splitlines()[0]}") from error
    return text


count = number(int, 1)
positive = number(float, 0, exclusive=True)


def make_parser(
    description: str | None, *, variants: Sequence[str] = tuple(VARIANTS), **recipe: object
) -> argparse.ArgumentParser:
    """The shared flags. `recipe` sets their defaults: epochs, image_size, batch_size, lr, alpha, scales, out..."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument_group("runs").add_argument
    add("--variants", nargs="+", choices=variants, default=[*variants[:2], CONTROL], help="the models to compare")
    add("--seeds", nargs="+", type=number(int, 0, 2**31), default=[42], help="one run of each variant for each seed")
    add("--folds", type=number(int, 2), help="cross-validate with this many folds for each seed")
    add("--likeness", type=number(float, 0.5, 1), default=LIKENESS, help="photos more alike are copies; 1 finds none")
    add("--val-only", action="store_true", help="score the validation split and leave the test split unseen")
    add("--out", type=Path, default=Path("runs"), help="results go here, and a sweep continues from them")
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=count, help="passes over the training split")
    add("--image-size", type=count, help="side in pixels")
    add("--batch-size", type=count, help="images in a step, over all processes")
    add("--lr", type=positive, help="learning rate")
    add("--device", type=device, default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda, cuda:1...")
    add("--workers", type=number(int, 0), default=2, help="processes that load data")
    add = parser.add_argument_group("the layers").add_argument
    add("--scales", nargs="+", type=count, default=[3, 5, 7], help="MEFE's pooling windows")
    add("--pooling", choices=["window", "grid"], help="with grid, --scales count cells, so windows follow a map's size")
    add("--alpha", type=number(float, 0, 1, exclusive=True), default=0.5, help="SCARF's share at the start")
    add("--new-lr-mult", type=positive, default=1.0, help="multiplies the learning rate of the new parameters")
    add("--new-decay-mult", type=number(float, 0), default=1.0, help="multiplies their weight decay")
    parser.set_defaults(**recipe)
    return parser


@contextmanager
def script_needs(extras: str) -> Iterator[None]:
    """Wrap a script's imports, so that a missing extra is reported in one line."""
    try:
        with needs(extras):
            yield
    except MissingExtraError as error:
        sys.exit(f"error: {error}")


def run_script(main: Callable[[], object]) -> None:
    """Run `main`, and report bad input in one line, without a traceback."""
    warnings.filterwarnings("ignore", "Multi-processing start method")  # MMEngine says that it forks its loaders
    try:
        main()
    except (ValueError, OSError, MissingExtraError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command continues from the finished runs.")
