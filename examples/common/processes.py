"""Keep the processes that torchrun starts in step."""

import atexit
import gc
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def join_processes(device: str) -> None:
    """Under torchrun, start the process group. MMEngine's own launcher would insist on a GPU."""
    if world_size() > 1 and not dist.is_initialized():
        if device != "cpu":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo" if device == "cpu" else "nccl")
        atexit.register(_leave)


def _leave() -> None:
    dist.destroy_process_group()
    # Finished runners hold the group in reference cycles. Its threads abort the process if they outlive Python.
    gc.collect()


def decided_by_main[T](decide: Callable[[], T]) -> T:
    """Call `decide` in the main process alone, and give every process its answer."""
    answer: list[Any] = [decide() if is_main() else None]
    if world_size() > 1:
        dist.broadcast_object_list(answer)
    return answer[0]
