"""Write a model yaml with our modules, from the installed Ultralytics' own table."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from torch import nn
from ultralytics.nn.tasks import guess_model_scale
from ultralytics.utils import ROOT, YAML

from seafec.integrations.ultralytics.places import Table, placement_rows, rows
from seafec.integrations.ultralytics.table import Options, build, check_options, our_row

#: The paper's values for detection.
RECIPE: dict[str, Options] = {
    "seafec": {"scales": [3, 7, 11], "alpha": 0.5},
    "scarf": {},
    "mefe": {"scales": [3, 7, 11]},
}


def write_config(
    model: str, path: str | os.PathLike[str], layer: str = "seafec", placement: str = "blocks", **options: Any
) -> Path:
    """Write the yaml of a stock `model`, such as `"yolo11n"` or `"yolov8s-seg"`, with our layers in it.

    Args:
        model: without a scale (`"yolo11"`), the file holds them all, and the name that it is opened by picks one.
        layer: `"seafec"`, `"scarf"` or `"mefe"`.
        placement: `"blocks"` for the backbone's blocks, `"two-convs"` for one conv each in backbone and neck, or
            `"deep-strides"` for the backbone's last two strided convs.
        options: `weights`, `scales`, `pooling` and `alpha`. The defaults are the paper's for detection.
    """
    path = Path(path)
    if path.suffix not in (".yaml", ".yml"):
        raise ValueError(f"Ultralytics needs a name that ends in .yaml, not {path.name}")
    options = check_options({"layer": layer, **RECIPE.get(layer, {}), **options})
    build(nn.Conv2d(8, 8, 3, device="meta"), options)  # refuses bad values now, not when the file is used
    name = re.sub(r"\.(ya?ml|pt)$", "", model)
    table, scale = _stock_table(name), guess_model_scale(name)
    if scale:
        if scale not in table.get("scales", ()):
            raise ValueError(f"the installed Ultralytics has no scale {scale} of {name}")
        if guess_model_scale(path) not in ("", scale):
            raise ValueError(f"Ultralytics reads the scale from the file's name, and {path.name} contradicts {name}")
        table["scales"] = {scale: table["scales"][scale]}
    places = placement_rows(table, placement)
    if not places:
        raise ValueError(f"{name} has no layer for the placement {placement!r}")
    for index in places:
        rows(table)[index][:] = our_row(rows(table)[index], options)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_format(table, name), encoding="utf-8")
    return path


def _stock_table(name: str) -> Table:
    files = {file.stem: file for file in (ROOT / "cfg" / "models").glob("*/*.yaml")}
    file = files.get(name) or files.get(re.sub(r"(?<=\d)[nslmx]", "", name, count=1))
    if file is None:
        raise ValueError(f"the installed Ultralytics has no model {name!r}. Try yolo11n, yolov8s or yolo11n-seg.")
    return YAML.load(file)


def _format(table: Table, name: str) -> str:
    """One numbered row a line, as people edit these files."""
    settings = {key: value for key, value in table.items() if key not in ("backbone", "head", "scales")}
    lines = [
        f"# {name} with seafec's layers, made by write_config from Ultralytics' layer table (AGPL-3.0).",
        "# Open it after `import seafec.integrations.ultralytics`, or with `seafec yolo`.",
        *(f"{key}: {_flow([value])[1:-1]}" for key, value in settings.items()),
    ]
    if "scales" in table:
        lines += ["scales: # depth, width, most channels"]
        lines += [f"  {scale}: {_flow(sizes)}" for scale, sizes in table["scales"].items()]
    for index, row in enumerate(rows(table)):
        lines += {0: ["", "backbone:"], len(table["backbone"]): ["", "head:"]}.get(index, [])
        text = re.sub(r"\bnull\b", "None", _flow(row))  # as in the stock files, whichever way this release read them
        lines.append(f"  - {text} # {index}")
    return "\n".join(lines) + "\n"


def _flow(values: list[Any]) -> str:
    return yaml.safe_dump(values, default_flow_style=True, sort_keys=False, width=10_000).strip()
