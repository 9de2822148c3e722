"""A fractional number of epochs on MMEngine, whose loops count whole ones."""

import math
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.registry import DATA_SAMPLERS


@DATA_SAMPLERS.register_module()
class ShortEpochs(DefaultSampler):
    """Shortens each of `ceil(epochs)` epochs alike, so that they add up to `epochs`. One batch is the least."""

    def __init__(self, dataset: Sized, epochs: float, batch_size: int, **options: Any) -> None:
        super().__init__(dataset, **options)
        self.length = min(max(round(self.num_samples * epochs / math.ceil(epochs)), batch_size), self.num_samples)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return islice(super().__iter__(), self.length)
