"""The kernels' threads and workspaces."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from seafec import MSCA, SEAFEC
from seafec.ops.cpu.runtime import launch, program
from tests.twins import randomized


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("openmp", [True, False])
def test_results_do_not_depend_on_the_threads(two_threads, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(launch, "_openmp", None)
    layer, x = randomized(SEAFEC(8, 8)).eval(), torch.randn(3, 8, 40, 30)
    shared = layer(x)
    torch.set_num_threads(1)
    assert torch.equal(layer(x), shared)


def everything(layer, x):
    with torch.no_grad():
        inferred = layer(x)
    y = layer(x)
    return [inferred, y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], y.detach().cos())]


@pytest.mark.parametrize(
    "build", [lambda: SEAFEC(19, 21), lambda: SEAFEC(19, 9, stride=2, norm=False), lambda: MSCA(19, 48)]
)
def test_results_repeat_whatever_the_last_call_left_in_the_workspace(two_threads, build):
    layer, x = randomized(build()), torch.randn(1, 19, 37, 30, requires_grad=True)
    expected, take = everything(layer, x), program._take_workspace

    def poisoned(size):
        memory, start = take(size)
        memory.fill(255)  # NaN
        return memory, start

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "_take_workspace", poisoned)
        torch.testing.assert_close(everything(layer, x), expected, rtol=0, atol=0)


def test_python_threads_share_a_layer():
    layer = randomized(SEAFEC(8, 8)).eval()
    inputs = [torch.randn(2, 8, 60, 60, requires_grad=True) for _ in range(12)]
    expected = [everything(layer, x) for x in inputs]
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(everything, [layer] * 12, inputs)), expected, rtol=1e-5, atol=1e-4)


def test_a_large_workspace_is_given_back(monkeypatch):
    monkeypatch.setattr(program, "_spares", [])
    monkeypatch.setattr(program, "LARGEST_SPARE", 2**20)
    layer = SEAFEC(8, 8).eval()
    layer(torch.randn(1, 8, 10, 10))
    ((_, kept),) = program._spares
    layer(torch.randn(1, 8, 300, 300))
    assert [start for _, start in program._spares] == [kept]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers(two_threads):
    layer, x = randomized(SEAFEC(8, 8)).eval().requires_grad_(False), torch.randn(2, 8, 20, 20)
    expected = layer(x)
    loader = DataLoader([x], None, num_workers=1, collate_fn=layer, multiprocessing_context="fork", timeout=120)
    assert torch.equal(next(iter(loader)), expected)
