"""Models from tables, and tables from models."""

from collections.abc import Callable
from typing import Any

from torch import nn
from ultralytics.utils import LOGGER

from seafec.integrations.ultralytics.conv import wrap_layers
from seafec.integrations.ultralytics.places import Table, placement_rows, row_convs, rows
from seafec.integrations.ultralytics.table import STOCK, build, is_ours, planned_layers, recorded_table, stock_table
from seafec.patching.patch import swapped
from seafec.patching.targets import named_convs


def parse_model(stock: Callable[..., Any], d: Table, ch: int, verbose: bool = True, *args: Any, **kwargs: Any) -> Any:
    """Let Ultralytics scale and build the stock modules, then swap ours in."""
    if not is_ours(d):
        return stock(d, ch, verbose, *args, **kwargs)
    table = stock_table(d)
    if len(table.get("scales") or ()) == 1:
        # Ultralytics takes the scale from the file's name, which need not say it, and must not contradict it.
        (scale,) = table["scales"]
        if (table.get("scale") or scale) != scale:
            raise ValueError(f"{d.get('yaml_file')} holds scale {scale} alone, but its name says {table['scale']}")
        table["scale"] = scale
    layers, *rest = stock(table, ch, verbose, *args, **kwargs)
    convs, built = dict(named_convs(layers)), {}
    for name, options in planned_layers(d, layers).items():
        try:
            if not isinstance(conv := convs.get(name), nn.Conv2d):
                raise ValueError("the model has no conv of that name")
            built[name] = build(conv, options)
        except ValueError as error:
            raise ValueError(f"model.{name} in the model's yaml: {error}") from error
    with swapped(layers, built):
        wrap_layers(layers)
    _label(layers, d)
    if verbose:
        for name, layer in built.items():
            LOGGER.info(f"    model.{name} is {type(layer).__name__}({layer.extra_repr()})")
    return layers, *rest


def record(model: Any) -> None:
    """Write the layers of a `BaseModel` into its yaml, from which training rebuilds it."""
    wrap_layers(model)
    model.yaml = recorded_table(model.yaml, model.model)
    _label(model.model, model.yaml)
    model.differs_from_yaml_file = True


def forget_stock_model(yolo: Any) -> None:
    """A `YOLO` keeps the model as it was in its predictor, and in the checkpoint that `save` and `resume` read."""
    yolo.predictor = yolo.ckpt_path = None
    if yolo.ckpt:
        yolo.ckpt = yolo.ckpt | {"model": yolo.model, "ema": None, "optimizer": None, "epoch": -1}


def preset_convs(placement: str, model: Any) -> list[nn.Module]:
    table = stock_table(model.yaml)
    places = (row_convs(model.model, index, rows(table)[index][2]) for index in placement_rows(table, placement))
    return [model.model.get_submodule(name) for names in places for name in names]


def _label(layers: Any, table: Table) -> None:
    for layer, (_, _, module, _) in zip(layers, rows(table), strict=True):
        layer.np = sum(parameter.numel() for parameter in layer.parameters())
        if module in STOCK:
            layer.type = module
