"""A whole SCARF, MEFE or SEAFEC as one op, since on a GPU a chain of small ops waits for Python.

The op reads all of a layer's tensors from one flat `packed` vector, and returns their gradients in the same way.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seafec.ops.dispatch import load
from seafec.ops.geometry import Geometry

#: SCARF's kernels take channels in blocks of this many.
BLOCK = 16
#: Buffers start, and maps' rows of channels end, on multiples of these, so that loads can be wide.
ALIGNMENT, PITCH = 256, 8


class Spec(NamedTuple):
    """All that the op knows of a layer, apart from its tensors.

    The last three fields have one entry for each norm: SCARF's if it has one, then MEFE's by stage and scale.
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
    #: The name of the process group that shares them, or "".
    shared: tuple[str, ...]

    @property
    def each(self) -> int:
        """The channels of one of MEFE's scales."""
        return max(self.channels // len(self.scales), 1) if self.scales else 0

    def norm_widths(self) -> list[int]:
        return [self.channels * self.geometry.taps] * self.normed + [self.each] * (3 * len(self.scales))

    def parameter_sizes(self) -> dict[str, int]:
        """The front of `packed`, in order. A kind that every scale or norm has lies side by side."""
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
        """The rest of `packed`."""
        width = sum(self.norm_widths())
        return {"running_mean": width, "running_var": width, "start": 1 if self.span and self.scales else 0}

    def cells(self, height: int, width: int) -> list[int]:
        """The pooled pixels of each scale, for an output of this size."""
        return [scale * scale if self.grid else ceil_div(height, scale) * ceil_div(width, scale) for scale in self.scales]

    def kept(self, batch: int, height: int, width: int) -> dict[str, tuple[int, torch.dtype]]:
        """What the backward pass reuses, for an output of this size. The sizes may be symbolic."""
        taps, padded, pitch = self.geometry.taps, round_up(self.channels, BLOCK), round_up(self.each, PITCH)
        cells, pixels = batch * sum(self.cells(height, width)), batch * height * width * len(self.scales)
        scarf = {
            "table": (padded * (taps * taps + 2 * taps + 3), torch.float32),
            "moments": (padded * (taps + 1) * (taps + 2) // 2, torch.float64),
            "statistics": (padded * taps * 2, torch.float64),
            "gates": (batch * padded * taps, torch.float32),
            "gate_terms": (batch * self.channels * taps * 2, torch.float32),
            "projection": (round_up(self.outputs, PITCH) * padded * taps, self.dtype),
        }
        mefe = {
            "affine": (3 * len(self.scales) * 4 * pitch, torch.float32),
            "pooled": (cells * round_up(self.channels, PITCH), self.dtype),
            "reduced": (cells * pitch, torch.float32),
            "context": (cells * pitch, torch.float32),
            "filtered": (pixels * pitch, self.dtype),
            "mixed": (pixels * pitch, self.dtype),
        }
        return {**(scarf if self.span else {}), **(mefe if self.scales else {})}

    def flatten(self) -> tuple[Any, ...]:
        """The fields in types that a `torch.library` schema has."""
        sizes = [self.channels, self.outputs, self.groups, *self.geometry, self.span]
        flags = [self.normed, self.grid, *self.batched]
        return sizes, flags, list(self.scales), self.dtype, list(self.eps), ",".join(self.shared)

    @staticmethod
    def unflatten(
        sizes: list[int], flags: list[bool], scales: list[int], dtype: torch.dtype, eps: list[float], shared: str
    ) -> "Spec":
        (channels, outputs, groups, *geometry, span), (normed, grid, *batched) = sizes, flags
        structure = channels, outputs, groups, Geometry(*geometry), span, normed, tuple(scales), grid
        return Spec(*structure, dtype, tuple(eps), tuple(batched), tuple(shared.split(",")))


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()


def forward(spec: Spec, x: Tensor, packed: Tensor) -> list[Tensor]:
    """The output in the layout of `x`, the norms' batch means and then variances, and the bytes to keep."""
    return _call("forward", spec, x, packed)


def backward(spec: Spec, x: Tensor, packed: Tensor, kept: Tensor, upstream: Tensor) -> list[Tensor]:
    """The gradients of `x` and of the parameters in `packed`."""
    return _call("backward", spec, x, packed, kept, upstream)


def _call(name: str, spec: Spec, x: Tensor, *tensors: Tensor) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return getattr(torch.ops.seafec, f"whole_{name}")([x, *tensors], is_channels_last(x), *spec.flatten())
    return getattr(load("seafec.ops.gpu.layer"), name)(spec, is_channels_last(x), x, *tensors)


def _implementation(name: str, tensors: list[Tensor], channels_last: bool, *fields: Any) -> list[Tensor]:
    return getattr(load("seafec.ops.gpu.layer"), name)(Spec.unflatten(*fields), channels_last, *tensors)


def _empty(like: Tensor, shape: Any, dtype: torch.dtype, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def _fake_forward(tensors: list[Tensor], channels_last: bool, *fields: Any) -> list[Tensor]:
    spec, (x, packed) = Spec.unflatten(*fields), tensors
    batch, (height, width) = x.shape[0], map(spec.geometry.output_size, x.shape[2:])
    kept = sum(round_up(size * dtype.itemsize, ALIGNMENT) for size, dtype in spec.kept(batch, height, width).values())
    y = _empty(x, (batch, spec.outputs, height, width), spec.dtype, channels_last)
    return [y, packed.new_empty(2 * sum(spec.norm_widths())), x.new_empty(kept, dtype=torch.uint8)]


def _fake_backward(tensors: list[Tensor], channels_last: bool, *fields: Any) -> list[Tensor]:
    x, packed, *_ = tensors
    parameters = sum(Spec.unflatten(*fields).parameter_sizes().values())
    return [_empty(x, x.shape, x.dtype, channels_last), packed.new_empty(parameters)]


_library = torch.library.Library("seafec", "FRAGMENT")
for _name, _fake in (("forward", _fake_forward), ("backward", _fake_backward)):
    _library.define(
        f"whole_{_name}(Tensor[] tensors, bool channels_last, int[] sizes, bool[] flags, int[] scales, "
        "ScalarType dtype, float[] eps, str shared) -> Tensor[]"
    )
    _library.impl(f"whole_{_name}", partial(_implementation, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"seafec::whole_{_name}", _fake, lib=_library)
