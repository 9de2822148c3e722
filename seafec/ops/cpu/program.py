"""List a sequence of launches once for each shape, and replay it with a few microseconds of Python for each.

A program holds no memory and no weight, so one serves every layer of the same shape, on any thread.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np

from seafec.ops.cpu.launch import Input, Number, Place, kernel, run
from seafec.ops.pages import CACHE_LINE

#: How many programs to remember: enough for every layer of a model at every size of multi-scale training.
PROGRAMS = 1024
NOWHERE = Place(0)


class _Step(NamedTuple):
    function: Any
    frame: array
    inputs: list[tuple[int, int]]  # a word of the frame, and the slot to add to it
    first_uses: list[tuple[int, int, Any]]  # a temporary's slot, its bytes, and how to allocate it
    last_uses: list[int]


class Program:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._steps: list[_Step] = []
        self._inputs = 0
        self._temporaries: list[tuple[int, int, Any]] = []  # their slots count down from -1
        self._last_step: dict[int, _Step] = {}

    def place(self) -> Place:
        """The next of the values that `run` is given: an address."""
        self._inputs += 1
        return Place(self._inputs)

    def number(self) -> Number:
        """The same for the `word` of a float."""
        return Number(self.place().slot)

    def scratch(self, size: int, zeroed: bool = False) -> Place:
        """A temporary, which lasts from the first launch that names it to the last."""
        slot = -1 - len(self._temporaries)
        self._temporaries.append((slot, 4 * size + CACHE_LINE, np.zeros if zeroed else np.empty))
        return Place(slot)

    def even_tasks(self, least: int, most: int) -> int:
        """A number of tasks that the threads share evenly, if `most` allows."""
        return min(least + -least % self.threads, most)

    def launch(self, what: kernel, tasks: int, *arguments: Any) -> None:
        function, words = what.bind(tasks, arguments)
        inputs = [(index, word.slot) for index, word in enumerate(words) if isinstance(word, Input)]
        frame = array("q", [word.offset if isinstance(word, Input) else word for word in words])
        self._steps.append(step := _Step(function, frame, inputs, [], []))
        for slot in {slot for _, slot in inputs if slot < 0}:
            if slot in self._last_step:
                self._last_step[slot].last_uses.remove(slot)
            else:
                step.first_uses.append(self._temporaries[-1 - slot])
            step.last_uses.append(slot)
            self._last_step[slot] = step

    def run(self, given: list[int]) -> None:
        assert len(given) == self._inputs
        values, held = [0, *given] + [0] * len(self._temporaries), {}
        for function, template, inputs, first_uses, last_uses in self._steps:
            for slot, size, allocate in first_uses:
                held[slot] = allocate(size, np.uint8)  # NumPy's large arrays get huge pages, and torch's do not
                values[slot] = held[slot].ctypes.data + CACHE_LINE - 1 & -CACHE_LINE
            frame = template[:]
            for index, slot in inputs:
                frame[index] += values[slot]
            run(function, frame)
            for slot in last_uses:
                del held[slot]
