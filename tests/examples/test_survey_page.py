"""docs/survey.md, from its synthetic mosaic to a spray map."""

import re
import shlex
from pathlib import Path

import pyogrio
import segment
import shapely

from seafec import cli
from seafec.deploy import OnnxModel

PAGE = (Path(__file__).parents[2] / "docs" / "survey.md").read_text()


def test_the_page_sprays_the_weeds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data, scope = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {}
    _, train, spray = (
        shlex.split(text.replace("\\\n", "")) for text in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    )
    exec(data, scope)
    segment.main(train[2:])
    cli.main(spray[1:])

    info = OnnxModel(spray[2]).info
    assert (info.band_names, info.resolution) == (("blue", "green", "red", "rededge", "nir"), 0.02)
    weeds = shapely.union_all([plant for name, plant in scope["plants"] if name == "weed"])
    sprayed = shapely.union_all(shapely.from_wkb(pyogrio.raw.read("maps/field_spray.gpkg")[2]))
    assert weeds.intersection(sprayed).area > 0.95 * weeds.area
    assert sprayed.difference(weeds.buffer(0.4)).area < 0.1 * sprayed.area  # a cell's diagonal and the buffer
    printed = float(re.search(r"Spray ([\d.]+)% of the field", capsys.readouterr().out)[1])
    assert abs(printed - 100 * sprayed.area / 11**2) < 0.01
