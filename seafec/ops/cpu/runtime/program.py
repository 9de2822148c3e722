"""List a sequence of launches once for each shape, and replay it with a few microseconds of Python for each.

A program holds no memory and no weight, so one serves every layer of the same shape, on any thread.
"""

import ctypes
from array import array
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from seafec.ops.cpu.runtime.launch import Input, Number, Place, kernel, run
from seafec.ops.pages import CACHE_LINE

#: How many programs to remember: enough for every layer of a model at every size of multi-scale training.
PROGRAMS = 1024
#: Bytes of workspace that are held for the next run, since new pages cost more than a pass over them.
LARGEST_SPARE = 2**26
NOWHERE = Place(0)

_spares: list[tuple[np.ndarray, int]] = []  # workspaces and their addresses: one for each caller at the same time


@dataclass
class _Temporary:
    size: int  # bytes
    zeroed: bool
    steps: range = range(0)
    offset: int = 0  # in the workspace


class _Step(NamedTuple):
    function: Any
    frame: int  # its first word
    threads: int
    zeroed: list[_Temporary]


class Program:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._steps: list[_Step] = []
        self._frames = array("q")
        self._blanks: list[tuple[int, int]] = []  # a word of the frames, and the slot to add to it
        self._inputs = 0
        self._temporaries: list[_Temporary] = []  # their slots count down from -1

    def place(self) -> Place:
        """The next of the values that `run` is given: an address."""
        self._inputs += 1
        return Place(self._inputs)

    def number(self) -> Number:
        """The same for the `word` of a float."""
        return Number(self.place().slot)

    def scratch(self, size: int, zeroed: bool = False) -> Place:
        """A temporary, which lasts from the first launch that names it to the last."""
        self._temporaries.append(_Temporary(4 * size + -4 * size % CACHE_LINE + CACHE_LINE, zeroed))
        return Place(-len(self._temporaries))

    def even_tasks(self, least: int, most: int) -> int:
        """A number of tasks that the threads share evenly, if `most` allows."""
        return min(least + -least % self.threads, most)

    def launch(self, what: kernel, tasks: int, *arguments: Any) -> None:
        function, words = what.bind(tasks, self.threads, arguments)
        step, index = _Step(function, len(self._frames), min(tasks, self.threads), []), len(self._steps)
        self._steps.append(step)
        for word in words:
            if isinstance(word, Input):
                self._blanks.append((len(self._frames), word.slot))
                if word.slot < 0:
                    temporary = self._temporaries[-1 - word.slot]
                    if temporary.zeroed and not temporary.steps:
                        step.zeroed.append(temporary)
                    temporary.steps = range(temporary.steps.start if temporary.steps else index, index + 1)
            self._frames.append(word.offset if isinstance(word, Input) else word)

    @cached_property
    def _workspace_size(self) -> int:
        """Place each temporary, the largest first, in the lowest gap among those that live at the same time."""
        placed: list[_Temporary] = []
        for new in sorted(self._temporaries, key=lambda temporary: -temporary.size):
            offset = 0
            for old in sorted(placed, key=lambda temporary: temporary.offset):
                meet = old.steps.start < new.steps.stop and new.steps.start < old.steps.stop
                if meet and old.offset < offset + new.size:
                    offset = max(offset, old.offset + old.size)
            new.offset = offset
            placed.append(new)
        return max((temporary.offset + temporary.size for temporary in placed), default=0)

    def run(self, given: list[int]) -> None:
        assert len(given) == self._inputs
        memory, start = _take_workspace(self._workspace_size)
        values = [0, *given, *[start + temporary.offset for temporary in reversed(self._temporaries)]]
        frames = self._frames[:]
        for index, slot in self._blanks:
            frames[index] += values[slot]
        address = frames.buffer_info()[0]
        for function, frame, threads, zeroed in self._steps:
            for temporary in zeroed:
                ctypes.memset(start + temporary.offset, 0, temporary.size)
            run(function, address + 8 * frame, threads)
        if len(memory) <= LARGEST_SPARE:
            _spares.append((memory, start))


def _take_workspace(size: int) -> tuple[np.ndarray, int]:
    with suppress(IndexError):
        if size + CACHE_LINE <= LARGEST_SPARE and len((spare := _spares.pop())[0]) >= size + CACHE_LINE:
            return spare
    memory = np.empty(size + CACHE_LINE, np.uint8)  # NumPy's large arrays get huge pages, and torch's do not
    return memory, memory.ctypes.data + CACHE_LINE - 1 & -CACHE_LINE
