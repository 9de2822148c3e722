"""A Numba whose internals have changed. Each case takes a new process, in which a part of the real one is removed."""

import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import seafec
from tests.twins import randomized

REMOVED = {
    "on import": "numba.core.codegen.JITCodeLibrary",
    "on compiling": "numba.core.compiler.compile_extra",
    "under torch.compile": "numba.core.compiler.compile_extra",
    "in a later forward pass": "numba.core.ccallback.CFunc.compile",
    "in the backward pass": "numba.core.ccallback.CFunc.compile",
}


@pytest.mark.parametrize("when", REMOVED)
def test_training_goes_on_with_one_warning(when, tmp_path):
    empty_cache = {"NUMBA_CACHE_DIR": str(tmp_path)} if "compil" in when else {}
    command = [sys.executable, "-m", "tests.ops.test_changed_numba", when]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | empty_cache, check=True)


def step(model, x, before_backward=lambda: None):
    y = model(x)
    before_backward()
    y.square().mean().backward()
    return [y, *(parameter.grad for parameter in model.parameters()), *model.buffers()]


def main(when):
    import numba.core.ccallback  # noqa: F401

    def remove_if(now):
        if now:
            pytest.MonkeyPatch().delattr(REMOVED[when])

    torch.manual_seed(0)
    model = randomized(torch.nn.Sequential(seafec.SEAFEC(4, 8), seafec.MSCA(8, 32)))
    x = torch.randn(3, 4, 16, 16)
    with seafec.backend("reference"):
        expected = step(copy.deepcopy(model), x)
    if when == "in a later forward pass":
        with torch.no_grad():
            copy.deepcopy(model[0]).eval()(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        remove_if(when != "in the backward pass")
        run = torch.compile(model, backend="aot_eager") if when == "under torch.compile" else model
        found = step(run, x, lambda: remove_if(when == "in the backward pass"))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
        with torch.no_grad():
            model.eval()(x)
    (warning,) = (str(warning.message) for warning in caught if "seafec" in str(warning.message))
    assert "reference path" in warning and REMOVED[when].rpartition(".")[2] in warning
    with seafec.backend("numba"), pytest.raises(seafec.BackendError):
        model(x)


if __name__ == "__main__":
    main(sys.argv[1])
