"""What SCARF, MEFE and SEAFEC share: `Conv2d`'s arguments, attributes and manners."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from seafec.layers.stored import StoredModule
from seafec.ops.geometry import Geometry
from seafec.ops.run import run
from seafec.ops.torch_private import is_traced

Size = int | tuple[int, int]
Device = torch.device | str | int | None


class ConvLike(StoredModule):
    """A layer that goes where a `Conv2d` does: (N, C, H, W) or (C, H, W) in, the conv's shape and dtype out."""

    transposed: ClassVar = False
    output_padding: ClassVar = (0, 0)
    padding_mode: ClassVar = "zeros"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size | str | None,
        dilation: Size,
        groups: int,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = whole("in_channels", in_channels), whole("out_channels", out_channels)
        self.groups = whole("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}")
        self.geometry = _geometry(kernel_size, stride, padding, dilation)
        self.bias = nn.Parameter(torch.zeros(out_channels, device=device, dtype=dtype)) if bias else None

    def reference(self, x: Tensor) -> Tensor:
        """The layer's equation, before its bias. A subclass that overrides any part of it runs as written."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, torch.fx.Proxy):
            if x.dim() == 3:
                return self.forward(x[None])[0]
            self._check_input(x)
        y = run(self, x)  # self.reference(x), or a fused op that computes the same
        return y if self.bias is None else y + self.bias.type_as(y)[:, None, None]

    def _check_input(self, x: Tensor) -> None:
        if torch.jit.is_tracing():
            return
        if x.dim() != 4 or x.shape[1] != self.in_channels:
            raise RuntimeError(
                f"{type(self).__name__} expects (N, {self.in_channels}, H, W) or ({self.in_channels}, H, W), "
                f"but got {tuple(x.shape)}"
            )
        smallest = max(1 - 2 * self.geometry.margin(), 1)
        if not is_traced(x) and (x.shape[2] < smallest or x.shape[3] < smallest):
            raise RuntimeError(f"a {x.shape[2]}x{x.shape[3]} input is too small for {self.extra_repr()}")

    def reset_parameters(self) -> None:
        """Reset this module's own tensors. As everywhere in torch, each child resets its own."""
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @property
    def kernel_size(self) -> tuple[int, int]:
        return self.geometry.kernel_size, self.geometry.kernel_size

    @property
    def stride(self) -> tuple[int, int]:
        return self.geometry.stride, self.geometry.stride

    @property
    def padding(self) -> tuple[int, int]:
        return self.geometry.padding, self.geometry.padding

    @property
    def dilation(self) -> tuple[int, int]:
        return self.geometry.dilation, self.geometry.dilation

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"{type(self).__name__} has no 'weight': its filter depends on the input, so no tensor stands for "
                "the conv's. Rescale, reset or fuse the conv before patching it."
            )
        return super().__getattr__(name)

    def arguments(self) -> dict[str, Any]:
        sizes = {"in_channels": self.in_channels, "out_channels": self.out_channels}
        return {**sizes, **self.geometry._asdict(), "groups": self.groups, "bias": self.bias is not None}

    def extra_repr(self) -> str:
        arguments = self.arguments()
        sizes = [str(arguments.pop(name)) for name in ("in_channels", "out_channels")]
        return ", ".join(sizes + [f"{name}={value!r}" for name, value in arguments.items()])


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}")
    return int(value)


def _side(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, tuple | list):
        if len(value) != 2 or value[0] != value[1]:
            raise ValueError(f"{name} must be one number or an equal pair, but is {value!r}")
        value = value[0]
    return whole(name, value, least)


def _geometry(kernel_size: Size, stride: Size, padding: Size | str | None, dilation: Size) -> Geometry:
    size, step, spacing = _side("kernel_size", kernel_size), _side("stride", stride), _side("dilation", dilation)
    if size % 2 == 0:
        raise ValueError(f"kernel_size must be odd, but is {size}")
    if padding == "same" and step > 1:
        raise ValueError("padding='same' needs stride 1, as in Conv2d. padding=None pads a strided layer alike.")
    if padding is None or padding == "same":
        padding = spacing * (size // 2)
    elif padding == "valid":
        padding = 0
    elif isinstance(padding, str):
        raise ValueError(f"padding must be a number, 'same', 'valid' or None, but is {padding!r}. It is always zeros.")
    return Geometry(size, step, _side("padding", padding, 0), spacing)
