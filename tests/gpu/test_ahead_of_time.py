"""Without a GPU, the compiler shows that the interpreter's kernels are valid Triton, and that they do not spill."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.gpu.ahead_of_time import TARGETS
from tests.gpu.watch import needs_interpreter

ROOT = Path(__file__).parents[2]


@needs_interpreter
def test_every_kernel_compiles_lean_for_every_card():
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    binaries = [json.loads(line) for line in result.stdout.splitlines()]
    sources = "".join(path.read_text() for path in (ROOT / "seafec/ops/gpu").glob("*.py"))
    kernels = re.findall(r"^@kernel\ndef (\w+)", sources, re.MULTILINE)
    compiled = {(binary["card"], binary["dtype"], binary["kernel"]) for binary in binaries}
    assert compiled == {(*target, kernel) for target in TARGETS for kernel in kernels}
    assert [b for b in binaries if b["stack"] > 128 or b["shared"] > 48 * 1024 or b["atomics"]] == []
