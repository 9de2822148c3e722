"""`seafec check`: report what runs where, try the kernels in a child process, and record the verdict."""

import importlib
import logging
import multiprocessing
import platform
import statistics
from typing import Any

import torch
from tqdm import tqdm

import seafec
from seafec.check import trial
from seafec.ops import gpu
from seafec.ops.dispatch import why_not_on
from seafec.ops.gpu import record

Times = list[tuple[trial.Case, dict[str, float]]]
CPU = torch.device("cpu")


def check(backend: str | None, timeout: float) -> bool:
    """Check one backend, by default the GPU's if there is one that it can run on. Returns whether nothing failed."""
    logging.getLogger("seafec").setLevel(logging.ERROR)  # the report says it all
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    print(f"seafec {seafec.__version__}, Python {platform.python_version()}, torch {torch.__version__}", end="")
    print(f", Numba {_version('numba')}, Triton {_version('triton')}", end="")
    print(f", CUDA {torch.version.cuda}, driver {record.driver_version()}" if cards else ", no CUDA device")
    for device in [CPU, *cards, *[torch.device("mps")] * torch.backends.mps.is_available()]:
        _say_choice("numba" if device == CPU else "triton", device)

    wanted = [] if backend == "numba" else cards or [CPU] * (backend == "triton")
    usable = [device for device in wanted if _can_run("triton", device)]
    if usable or backend == "triton":
        unlike = {record.path(device): device for device in reversed(usable)}  # cards of one kind share a record
        verdicts = [_check_card(device, timeout) for device in unlike.values()]
        return bool(verdicts) and all(verdicts)
    if not _can_run("numba", CPU):
        return False
    fault, _ = run_trial("numba", CPU, timeout)
    print(f"Failed: {fault}." if fault else "The CPU kernels are right, and are now compiled and cached.")
    return not fault


def _check_card(device: torch.device, timeout: float) -> bool:
    fault, times = run_trial("triton", device, timeout)
    if times:
        print(f"{'A forward and backward pass, in ms':<76}{'fused':>9}{'reference':>10}{'Conv2d':>9}")
    for case, seconds in times:
        print(f"{case!s:<76}" + "{:9.2f}{:10.2f}{:9.2f}".format(*(1e3 * value for value in seconds.values())))
    print(f"Failed: {fault}." if fault else "The kernels are right.")
    print(f"Recorded in {record.write(device, fault or why_slower(times))}")
    gpu.why_not.cache_clear()
    _say_choice("triton", device)
    return not fault


def why_slower(times: Times) -> str:
    """The kernels have to win in every precision, since a record holds for them all."""
    for dtype in dict.fromkeys(case.dtype for case, _ in times):
        ratio = statistics.geometric_mean(t["fused"] / t["reference"] for case, t in times if case.dtype == dtype)
        if not ratio < 1:
            return f"the kernels take {ratio:.2f} times as long as the reference path in {dtype}"
    return ""


def run_trial(backend: str, device: torch.device, timeout: float) -> tuple[str, Times]:
    """The fault or "", and the timings. Nothing that the child does can stop this process."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=trial.run, args=(backend, device, writer))
    child.start()
    writer.close()
    doing, times = "starting", Times()
    try:
        with tqdm(desc=f"Compiling and checking {backend} on {device}", unit="case", leave=False) as bar:
            while reader.poll(timeout):
                kind, value = reader.recv()
                if kind == "steps":
                    bar.reset(value)
                elif kind == "step":
                    bar.update(doing != "starting")
                    doing = value
                elif kind == "times":
                    times.append(value)
                else:
                    return value if kind == "end" else f"the kernels failed on {doing} ({value})", times
        return f"the kernels hung for {timeout:g} s on {doing}", times
    except EOFError:
        child.join(timeout)
        return f"the kernels crashed with exit code {child.exitcode} on {doing}", times
    finally:
        child.kill()
        child.join(10)


def _can_run(backend: str, device: torch.device) -> bool:
    if reason := why_not_on(backend, device, True):
        print(f"Cannot check {backend} on {device}: {reason}.")
    return not reason


def _say_choice(backend: str, device: torch.device) -> None:
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device
    reason = why_not_on(backend, device, False)
    if device.type == "cuda":
        reason = why_not_on(backend, device, True) or reason
    because = "its kernels passed this check" if backend == "triton" else "it has kernels for the CPU"
    print(f"{name}: auto takes {'the reference path' if reason else backend}: {reason or because}.")


def _version(package: str) -> Any:
    try:
        return importlib.import_module(package).__version__
    except Exception as error:  # a broken install is what this command is there to report
        return f"missing ({type(error).__name__})"
