"""The manual's `python` blocks and the docstrings' examples run."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import seafec.layers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "docs"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        exec(compile(block, page.name, "exec"), scope)


def test_links():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_docstring_examples():
    runner = doctest.DocTestRunner()
    layers = [
        importlib.import_module(f"seafec.layers.{module.name}")
        for module in pkgutil.iter_modules(seafec.layers.__path__)
    ]
    scope = {name: value for module in layers for name, value in vars(module).items()} | vars(seafec)
    for name in seafec.__all__:
        for example in doctest.DocTestFinder(recurse=False).find(scope[name], name, globs=scope):
            runner.run(example)
    assert runner.tries > 0 and runner.failures == 0
