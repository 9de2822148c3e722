"""Compile the kernels for GPUs that are not there: `python -m tests.gpu.ahead_of_time`.

Prints each binary's resources as a line of JSON. It is a script because the interpreter stays on for a process.
"""

import json
import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from seafec import MEFE, SCARF, SEAFEC
from seafec.ops import layer as fused_op

CARDS = 80, 75, 86, 89, 90, 120
#: Every precision on the first card, and one on each of the others.
TARGETS = [(80, "float32"), (80, "float16"), (80, "bfloat16")]
TARGETS += zip(CARDS[1:], ["float16", "float32", "bfloat16", "bfloat16", "float16"], strict=True)


class AbsentGPU:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(capability):
    """Launches compile and look up their binaries, and do not run. Yields the binaries by their hash."""
    binaries = {}

    def compile_only(kernel, grid):
        return lambda **arguments: binaries.setdefault((found := kernel.warmup(grid=grid, **arguments)).hash, found)

    triton.runtime.driver.set_active(AbsentGPU(capability))
    with patch.object(triton.JITFunction, "__getitem__", compile_only):
        yield binaries


def train(layer, shape, dtype, layout=torch.contiguous_format):
    x = torch.zeros(shape, dtype=dtype).to(memory_format=layout).requires_grad_()
    y = fused_op.run("triton", layer, x)
    y.backward(y)


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack, static = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "SHARED"))
    found = {"registers": registers, "stack": stack, "shared": static + binary.metadata.shared}
    return {"kernel": binary.name, **found, "atomics": bool(re.search(r"\b(atom|red)\.", binary.asm["ptx"]))}


def retargeted(binary, card):
    """Three quarters of the time goes on making the GPU dialect, which for these kernels is the same on every card."""
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        file.write(binary.asm["ttgir"].replace(f"cuda:{CARDS[0]}", f"cuda:{card}"))
        file.flush()
        return triton.compile(file.name, target=GPUTarget("cuda", card, 32))


def compile_all(dtype):
    with compiling_for(CARDS[0]) as binaries:
        train(SEAFEC(32, 32), (2, 32, 14, 14), dtype)
        before = len(binaries)
        train(SEAFEC(7, 1, stride=2, dilation=3, padding=1), (3, 7, 33, 5), dtype)
        train(SEAFEC(48, 16, groups=16), (16, 48, 1, 32), dtype)
        assert len(binaries) == before, "another shape compiled more kernels"
    return list(binaries.values())


def compile_other_branches(card):
    """Those that a SEAFEC with the default arguments does not take."""
    with compiling_for(card) as binaries:
        train(SCARF(8, 8, 1, norm=False), (2, 8, 9, 9), torch.float16, torch.channels_last)
        if card == CARDS[0]:
            train(MEFE(8, 8, pooling="grid").eval(), (2, 8, 2, 9), torch.float16)
    return list(binaries.values())


def main():
    others = compile_other_branches(CARDS[0])
    for first, direct in zip(others, compile_other_branches(CARDS[-1]), strict=False):
        assert retargeted(first, CARDS[-1]).asm["cubin"] == direct.asm["cubin"], "retargeting has become unsound"
    for card, dtype in TARGETS:
        binaries = compile_all(getattr(torch, dtype))
        if card != CARDS[0]:
            binaries = [retargeted(binary, card) for binary in binaries]
        for binary in binaries + others * ((card, dtype) == (CARDS[0], "float16")):
            print(json.dumps({"card": card, "dtype": dtype, **resources(binary)}), flush=True)


if __name__ == "__main__":
    main()
