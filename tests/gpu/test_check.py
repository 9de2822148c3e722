"""`seafec check` from the command line to `auto`, with Triton's interpreter as the card."""

import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import seafec
from seafec.check import command, trial
from seafec.cli import main
from seafec.ops import gpu
from seafec.ops.gpu import record
from tests.gpu.watch import needs_interpreter

pytestmark = needs_interpreter
CPU = torch.device("cpu")
CHECK = ["check", "--backend", "triton"]


def why_not():
    """As a new process would find it."""
    gpu.why_not.cache_clear()
    return gpu.why_not(CPU, False)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEAFEC_CACHE", str(tmp_path / "records"))
    gpu._log_once.cache_clear()
    yield
    gpu.why_not.cache_clear()
    logging.getLogger("seafec").setLevel(logging.NOTSET)


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Edit a copy of the package, which the child process then imports."""
    shutil.copytree(Path(seafec.__file__).parent, tmp_path / "seafec", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.syspath_prepend(tmp_path)

    def edit(name, old, new):
        file = tmp_path / "seafec/ops/gpu" / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    return edit


def test_right_kernels_are_taken_only_if_they_are_faster(monkeypatch, capsys):
    run_trial, found = command.run_trial, []
    monkeypatch.setattr(command, "run_trial", lambda *arguments: found.append(run_trial(*arguments)) or found[0])
    main(CHECK)
    report = capsys.readouterr().out
    assert f"torch {torch.__version__}" in report and "cpu: auto takes numba" in report and "Conv2d" in report
    assert "The kernels are right" in report and "times as long as the reference path" in why_not()

    fault, times = found[0]
    faster = [(case, seconds | {"fused": seconds["reference"] / 2}) for case, seconds in times]
    monkeypatch.setattr(command, "run_trial", lambda *_: (fault, faster))
    main(CHECK)
    assert "auto takes triton" in capsys.readouterr().out and why_not() == ""


START = "    with torch.cuda.device_of(x):  #"


@pytest.mark.parametrize(
    ("file", "old", "new", "options", "reason"),
    [
        ("mefe_kernels.py", "grad *= gate * (1 - gate)", "grad *= gate", [], r"wrong on 4x3x3x1.*grad is off by"),
        ("entry.py", "[x_grad.to(x.dtype), flat]", "[x_grad * (1 + 1e-6 * torch.rand(1)), flat]", [], "same twice"),
        ("entry.py", START, f"    __import__('os').kill(__import__('os').getpid(), 9)\n{START}", [], "crashed.* -9"),
        ("entry.py", START, f"    __import__('time').sleep(600)\n{START}", ["--timeout", "5"], "hung for 5 s"),
    ],
    ids=["wrong", "race", "crash", "hang"],
)
def test_a_planted_fault_revokes_a_pass(plant, file, old, new, options, reason):
    record.write(CPU, "")
    assert why_not() == ""
    plant(file, old, new)
    with pytest.raises(SystemExit) as stop:
        main(CHECK + options)
    assert stop.value.code == 1
    assert re.search(reason, why_not())


def test_the_kernels_have_to_win_in_every_precision():
    half = trial.TINY._replace(dtype=torch.float16)
    times = [(trial.TINY, {"fused": 1.0, "reference": 9.0}), (half, {"fused": 3.0, "reference": 2.0})]
    assert "1.50 times as long as the reference path in torch.float16" in command.why_slower(times)
    assert command.why_slower([*times, (half, {"fused": 1.0, "reference": 2.0})]) == ""


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda text: text[:-9], lambda _: b"\xff\xfe\x00", lambda _: b"[]", lambda _: b'{"passed": true}'],
)
def test_a_damaged_record_is_named(damage):
    file = record.write(CPU, "")
    file.write_bytes(damage(file.read_bytes()))
    assert f"the record {file} is damaged" in why_not()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (triton, "__version__", "9.9.0"),
        (torch, "__version__", "9"),
        (seafec, "__version__", "9"),
        (record, "driver_version", str),
    ],
)
def test_a_record_holds_for_its_own_versions_only(owner, name, value, monkeypatch):
    assert json.loads(record.write(CPU, "").read_text())["passed"] and why_not() == ""
    monkeypatch.setattr(owner, name, value)
    assert "Run `seafec check`" in why_not()


def test_a_folder_that_cannot_be_written_is_reported(tmp_path, monkeypatch):
    (tmp_path / "records").write_text("a file")
    monkeypatch.setattr(command, "run_trial", lambda *_: ("", []))
    with pytest.raises(SystemExit, match=r"Nothing was recorded\. SEAFEC_CACHE"):
        main(CHECK)
    assert "Run `seafec check` once" in why_not()


def test_with_no_record_one_line_names_the_command_and_triton_stays_unloaded(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    code = """if True:
        import sys, torch
        from seafec.ops.dispatch import why_not_on
        torch.cuda.get_device_name, torch.cuda.get_device_capability = lambda _: "Tesla T4", lambda _: (7, 5)
        assert all(why_not_on("triton", torch.device("cuda", index), False) for index in (0, 1, 0))
        assert "triton" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stderr.splitlines()) == 1 and "Run `seafec check`" in done.stderr


def test_without_a_gpu_the_cpu_kernels_are_checked(capsys):
    main(["check"])
    assert "The CPU kernels are right" in capsys.readouterr().out
