"""The models that the examples compare, as arguments of `seafec.patch`."""

from argparse import Namespace
from typing import Any

import torch
from torch import nn

import seafec

CONTROL = "equal-cost"  # the baseline, trained for as long as the slowest other variant
VARIANTS: dict[str, tuple[str, str] | None] = {
    "stock": None,
    "seafec": ("seafec", "keep"),
    "scarf": ("scarf", "keep"),
    "seafec-reset": ("seafec", "reset"),
    "scarf-reset": ("scarf", "reset"),
    "mefe-reset": ("mefe", "reset"),
    CONTROL: None,
}


def patch_arguments(variant: str, args: Namespace) -> dict[str, Any] | None:
    """`layer`, `weights` and the options that this layer takes, or None for the stock model."""
    recipe = VARIANTS.get(variant)
    if recipe is None:
        return None
    layer, weights = recipe
    arguments: dict[str, Any] = {"layer": layer, "weights": weights}
    if layer != "scarf":
        arguments["scales"] = tuple(args.scales)
        if args.pooling:
            arguments["pooling"] = args.pooling
    if layer == "seafec":
        arguments["alpha"] = args.alpha
    return arguments


def apply_variant(model: nn.Module, variant: str, args: Namespace, targets: Any = None) -> None:
    """Patch `model` in place, drawing no numbers from the random stream that later orders and augments the data."""
    if arguments := patch_arguments(variant, args):
        with torch.random.fork_rng(devices=[]):
            seafec.patch(model, targets=targets, **arguments)


def paramwise_config(model: nn.Module, args: Namespace) -> dict[str, Any]:
    """MMEngine's `paramwise_cfg` for --new-lr-mult and --new-decay-mult."""
    if args.new_lr_mult == args.new_decay_mult == 1:
        return {}  # any entry gives each parameter a group of its own, which slows the optimiser
    multipliers = {"lr_mult": args.new_lr_mult, "decay_mult": args.new_decay_mult}
    return {"custom_keys": dict.fromkeys(seafec.added_parameters(model), multipliers)}
