"""What only a new process can show: the import, the first call, and peak memory."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.suite.race import OURS, Row, Settings

FIRST_CALLS = """
import time, torch
def lap(run):
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start)
lap(lambda: __import__("seafec"))
import seafec
layer, x = seafec.SEAFEC(64, 64), torch.randn(2, 64, 28, 28)
with torch.no_grad():
    lap(lambda: layer.eval()(x))
lap(lambda: layer.train()(x).sum().backward())
"""
GROWTH = """
import re, sys, time, torch, seafec
# getrusage would report the peak of the process that started this one.
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
layer, side = seafec.SEAFEC(32, 32), int(sys.argv[1])
def step(x):
    start = time.perf_counter()
    layer(x).sum().backward()
    return time.perf_counter() - start
step(torch.randn(2, 32, 16, 16))
before = peak()
x = torch.randn(1, 32, side, side)
print(sorted(step(x) for _ in range(3))[1], peak() - before)
"""


def start_up(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {} if settings.quick else {"NUMBA_CACHE_DIR": cache}
        for state in ["warm"] if settings.quick else ["cold", "warm"]:
            steps = "import", "first inference", "then a first training step"
            for step, seconds in zip(steps, _numbers(FIRST_CALLS, environment), strict=True):
                yield Row("start-up", f"{state} cache", "reset", step, 1, OURS, seconds, "s")


def growth(settings: Settings) -> Iterator[Row]:
    """A training step at a usual size, and at ten times its pixels. Only Linux tells a new process its own peak."""
    if sys.platform != "linux":
        return
    for side in [32] if settings.quick else [320, 1012]:
        seconds, kibibytes = _numbers(GROWTH, {}, str(side))
        labels = "growth", f"1x32x{side}x{side}", "reset"
        yield Row(*labels, "time", 1, OURS, 1e9 * seconds / side**2, "ns a pixel")
        yield Row(*labels, "peak memory", 1, OURS, 1024 * kibibytes / side**2, "bytes a pixel")


def _numbers(program: str, environment: dict[str, str], *arguments: str) -> list[float]:
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    printed = subprocess.check_output([sys.executable, "-c", program, *arguments], env=variables, text=True)
    return [float(number) for number in printed.split()]
