"""Our modules in a model's layer table: reading them out of it, and writing a model's layers into it.

A row of ours is a stock row under another name, with our options as a trailing dict. Layers that no row can
describe are listed by name under the table's `seafec` key.
"""

from copy import deepcopy
from typing import Any

from torch import nn

from seafec.integrations.ultralytics.conv import our_layers
from seafec.integrations.ultralytics.places import BLOCKS, Table, row_convs, rows
from seafec.layers.base import ConvLike
from seafec.patching import LAYERS, build_layer

Options = dict[str, Any]

STOCK = {"SEAFEC": "Conv", "SCARF": "Conv", "MEFE": "Conv", "C2f_SEAFEC": "C2f", "C3k2_SEAFEC": "C3k2"}
LAYER_OPTIONS = {"seafec": ("scales", "pooling", "alpha"), "scarf": (), "mefe": ("scales", "pooling")}
BY_NAME = "seafec"


def is_ours(table: Table) -> bool:
    return BY_NAME in table or any(row[2] in STOCK for row in rows(table))


def stock_table(table: Table) -> Table:
    """A copy with stock modules in place of ours."""
    stock = deepcopy({key: value for key, value in table.items() if key != BY_NAME})
    for part in ("backbone", "head"):
        stock[part] = [
            [source, repeats, STOCK[module], _split(args)[0]] if module in STOCK else [source, repeats, module, args]
            for source, repeats, module, args in stock[part]
        ]
    return stock


def planned_layers(table: Table, layers: nn.Sequential) -> dict[str, Options]:
    """The options of each layer that `table` asks for, by its name in `layers`."""
    plan = {}
    for index, (_, _, module, args) in enumerate(rows(table)):
        if module in STOCK:
            options = _split(args)[1]
            if STOCK[module] == "Conv":
                options = {"layer": module.lower(), **options}
            plan.update(dict.fromkeys(row_convs(layers, index, STOCK[module]), options))
    plan.update({name.removeprefix("model."): options for name, options in table.get(BY_NAME, {}).items()})
    checked = {}
    for name, options in plan.items():
        try:
            checked[name] = check_options(options)
        except ValueError as error:
            raise ValueError(f"model.{name} in the model's yaml: {error}") from error
    return checked


def check_options(options: Options) -> Options:
    """With `layer` filled in, and the layers' own `norm` spelt as `weights`."""
    options = {"layer": "seafec", **options}
    if options["layer"] not in list(LAYERS):
        raise ValueError(f"layer must be one of {', '.join(LAYERS)}, but is {options['layer']!r}")
    if "weights" not in options and isinstance(options.get("norm"), bool):
        options["weights"] = "reset" if options.pop("norm") else "keep"
    known = ("layer", "weights", *LAYER_OPTIONS[options["layer"]])
    if unknown := [key for key in options if key not in known]:
        raise ValueError(f"{options['layer'].upper()} takes {', '.join(known)}, but not {unknown[0]!r}")
    return options


def build(conv: nn.Conv2d, options: Options) -> ConvLike:
    """A table that names no `weights` builds the paper's reset layer, until pretrained weights arrive."""
    return build_layer(conv, **{"weights": "reset", **options})


def describe(layer: ConvLike) -> Options:
    """The options that build `layer` again."""
    kind = next(name for name, cls in LAYERS.items() if isinstance(layer, cls))
    arguments = layer.arguments()
    options = {name: arguments[name] for name in LAYER_OPTIONS[kind]}
    return _plain({"layer": kind, "weights": "reset" if arguments.get("norm", True) else "keep", **options})


def our_row(row: list[Any], options: Options) -> list[Any]:
    """The stock `row` with our layers in it."""
    source, repeats, module, args = row
    options = _plain(options)
    if module in BLOCKS:
        module = f"{module}_SEAFEC"
        if options["layer"] == "seafec":
            del options["layer"]
    else:
        module = options.pop("layer").upper()
    return [source, repeats, module, [*args, options] if options else args]


def recorded_table(table: Table, layers: nn.Sequential) -> Table:
    """`table`, rewritten to build the structure that `layers` has now."""
    table = stock_table(table)
    left = {name: describe(layer) for name, layer in our_layers(layers).items()}
    for index, row in enumerate(rows(table)):
        names = row_convs(layers, index, row[2]) if row[2] in STOCK.values() else []
        if names and names[0] in left and all(left.get(name) == left[names[0]] for name in names):
            row[:] = our_row(row, left[names[0]])
            left = {name: options for name, options in left.items() if name not in names}
    if left:
        table[BY_NAME] = {f"model.{name}": options for name, options in left.items()}
    return table


def _split(args: list[Any]) -> tuple[list[Any], Options]:
    """A row's stock arguments and our options. Without its braces, yaml gives each option a dict of its own."""
    options = {key: value for arg in args if isinstance(arg, dict) for key, value in arg.items()}
    return [arg for arg in args if not isinstance(arg, dict)], options


def _plain(options: Options) -> Options:
    """A copy that safe yaml can hold."""
    plain = dict(options)
    if "scales" in plain:
        plain["scales"] = [int(scale) for scale in plain["scales"]]
    if "alpha" in plain:
        plain["alpha"] = float(plain["alpha"])
    return plain
