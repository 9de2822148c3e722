"""The kernels' threads and their disk cache."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from seafec import SEAFEC
from seafec.ops.cpu import launch
from tests.twins import randomized

ONE_KERNEL = """
import torch
from seafec.ops.cpu import layout
x = torch.randn(2, 19, 5, 7)
assert torch.equal(layout.to_rows(x)[..., :19], x.permute(0, 2, 3, 1))
print(*(function.cache_hits for function in layout._from_planes.compiled.values()))
"""


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def run(program, **environment):
    return subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment, text=True).strip()


@pytest.mark.parametrize("openmp", [True, False])
def test_results_do_not_depend_on_the_threads(two_threads, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(launch, "_openmp", None)
    layer, x = randomized(SEAFEC(8, 8)).eval(), torch.randn(3, 8, 40, 30)
    shared = layer(x)
    torch.set_num_threads(1)
    assert torch.equal(layer(x), shared)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers(two_threads):
    layer, x = randomized(SEAFEC(8, 8)).eval().requires_grad_(False), torch.randn(2, 8, 20, 20)
    expected = layer(x)
    loader = DataLoader([x], None, num_workers=1, collate_fn=layer, multiprocessing_context="fork", timeout=120)
    assert torch.equal(next(iter(loader)), expected)


def test_a_second_process_loads_from_the_cache(tmp_path):
    assert [run(ONE_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["0", "1"]


def test_nowhere_to_write():
    # Permissions do not bind root, who runs many CI jobs, so every folder is made to fail as a read-only one does.
    read_only = """
import os
def refuse(*args, **kwargs):
    raise PermissionError("read-only file system")
os.makedirs = refuse
"""
    assert run(read_only + ONE_KERNEL) == "0"
