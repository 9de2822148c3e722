"""Without a GPU, the compiler is the only check that the interpreter's kernels are also valid Triton."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
#: What a block may use on the Ampere and Ada cards that have the least.
SHARED_MEMORY = 99 * 1024


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile the kernels for this GPU")
@pytest.mark.parametrize("variant", ["80 float32 grid", "90 bfloat16 window"])
def test_every_kernel_compiles(variant):
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", *variant.split()]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    shared = json.loads(result.stdout)
    assert set(shared) == {
        f"seafec.ops.gpu.{path.stem}.{name}"
        for path in (ROOT / "seafec/ops/gpu").glob("*.py")
        for name in re.findall(r"^@kernel\(.*\)\ndef (\w+)", path.read_text(), re.MULTILINE)
    }
    assert max(shared.values()) <= SHARED_MEMORY
