"""The kernels' disk cache: whatever is wrong with it costs one compilation."""

import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch

from seafec.ops import cpu
from seafec.ops.cpu.runtime import launch, sums

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def comes_from_the_cache():
    """Run a small kernel that this process has forgotten."""
    kernel, parts, out = sums.add_up_lanes, torch.arange(3.0 * launch.LANES), torch.empty(1)
    kernel.compiled.clear()
    kernel(1, out, parts, 3, launch.LANES)
    assert out == parts.sum()
    (function,) = kernel.compiled.values()
    return bool(function.cache_hits)


def test_a_second_process_loads_from_the_cache():
    assert not comes_from_the_cache()
    program = "from tests.ops.test_cache import comes_from_the_cache as check; assert check()"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def zero_machine_code(content):
    """The file still unpickles."""
    start = content.find(b"\x7fELF") + 64
    return content[:start] + bytes(64) + content[start + 64 :]


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbage": lambda content: random.Random(0).randbytes(len(content)),
    "zeroed in places": zero_machine_code,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(cache, suffix, damage):
    comes_from_the_cache()
    (file,) = cache.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, True]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_file_that_can_be_neither_read_nor_replaced(cache, suffix):
    comes_from_the_cache()
    (file,) = cache.rglob(f"*.{suffix}")
    file.unlink()
    file.mkdir()
    assert not comes_from_the_cache()


@pytest.mark.parametrize("room", [0, 2000])  # for nothing, and for the index alone
def test_a_full_disk(room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        assert not comes_from_the_cache()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, True]


def test_nowhere_to_write(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only file system")

    monkeypatch.setattr(os, "makedirs", refuse)  # permissions do not bind root, who runs many CI jobs
    assert not comes_from_the_cache()


def test_every_source_file_is_in_the_key():
    files = list(Path(cpu.__file__).parent.rglob("*.py"))
    assert len({file.parent for file in files}) > 1 and all(file.read_bytes() in launch._sources() for file in files)
