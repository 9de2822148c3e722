"""All that the fused op knows of a layer, and the order of its tensors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from seafec.ops.geometry import Geometry


class Spec(NamedTuple):
    """All that the op knows of a layer, apart from its tensors.

    The last two fields have one entry for each norm: SCARF's if it has one, then MEFE's by stage and scale.
    """

    channels: int
    outputs: int
    groups: int
    geometry: Geometry
    #: The width of the channel gate's filter, or 0 without SCARF.
    span: int
    normed: bool
    #: Empty without MEFE.
    scales: tuple[int, ...]
    grid: bool
    dtype: torch.dtype
    eps: tuple[float, ...]
    #: Whether the norm uses the batch's statistics.
    batched: tuple[bool, ...]

    @property
    def each(self) -> int:
        """The channels of one of MEFE's scales."""
        return max(self.channels // len(self.scales), 1) if self.scales else 0

    def norm_widths(self) -> list[int]:
        return [self.channels * self.geometry.taps] * self.normed + [self.each] * (3 * len(self.scales))

    def norm_counts(self, batch: int, height: int, width: int) -> list[int]:
        """The values that each norm has for one channel, with an output of this size."""
        pixels = [height * width] * self.normed + self.cells(height, width) * 2 + [height * width] * len(self.scales)
        return [batch * count for count in pixels]

    def by_name(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """The op's tensors, or what stands for them, by kind: a list where every scale or norm has one."""
        return {name: tensors[place] for name, place in _places(self)[0].items()}

    def tensor_sizes(self) -> list[int]:
        return _places(self)[1]

    def parameter_sizes(self) -> dict[str, int]:
        """The op's parameters, in order. A kind that every scale or norm has lies side by side."""
        taps, width = self.geometry.taps, self.each * len(self.scales)
        features = self.channels * taps if self.span else 0
        return {
            "project": self.outputs * features // self.groups,
            "expand": features * taps,
            "attend": features,
            "eca": self.span,
            "slope": 1 if self.span else 0,
            "shift": 0 if self.normed else features,
            "fuse": self.outputs * width,
            "mix": width * self.each,
            "edge": width * 9,
            "reduce": width * self.channels,
            "spread": width * 9,
            "logit": 1 if self.span and self.scales else 0,
            "gamma": sum(self.norm_widths()),
            "beta": sum(self.norm_widths()),
        }

    def buffer_sizes(self) -> dict[str, int]:
        """The buffers that follow them."""
        width = sum(self.norm_widths())
        return {"running_mean": width, "running_var": width, "start": 1 if self.span and self.scales else 0}

    def cells(self, height: int, width: int) -> list[int]:
        """The pooled pixels of each scale, for an output of this size."""
        return [
            scale * scale if self.grid else ceil_div(height, scale) * ceil_div(width, scale) for scale in self.scales
        ]

    def flatten(self) -> tuple[Any, ...]:
        """The fields in types that a `torch.library` schema has."""
        sizes = [self.channels, self.outputs, self.groups, *self.geometry, self.span]
        flags = [self.normed, self.grid, *self.batched]
        return sizes, flags, list(self.scales), self.dtype, list(self.eps)

    @staticmethod
    def unflatten(
        sizes: list[int], flags: list[bool], scales: list[int], dtype: torch.dtype, eps: list[float]
    ) -> "Spec":
        (channels, outputs, groups, *geometry, span), (normed, grid, *batched) = sizes, flags
        structure = channels, outputs, groups, Geometry(*geometry), span, normed, tuple(scales), grid
        return Spec(*structure, dtype, tuple(eps), tuple(batched))


@lru_cache(1024)
def _places(spec: Spec) -> tuple[dict[str, Any], list[int]]:
    """Where each kind is among the op's tensors, and the size of each of those."""
    scales = len(spec.scales)
    norms = spec.norm_widths()[: spec.normed + 2 * scales] + [spec.each * scales] * bool(scales)
    places: dict[str, Any] = {}
    sizes: list[int] = []
    for name, size in (spec.parameter_sizes() | spec.buffer_sizes()).items():
        if name in ("gamma", "beta", "running_mean", "running_var"):
            places[name], parts = slice(len(sizes), len(sizes) + len(norms)), norms
        elif not size:
            continue
        elif name in ("reduce", "spread"):
            places[name], parts = slice(len(sizes), len(sizes) + scales), [size // scales] * scales
        else:
            places[name], parts = len(sizes), [size]
        sizes += parts
    return places, sizes


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step
