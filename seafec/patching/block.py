"""A block to add to a model that has no conv to replace."""

from typing import Any

import torch
from torch import Tensor, nn

from seafec.layers.seafec import SEAFEC


class SEAFECBlock(nn.Module):
    """`x + SEAFEC(x)`, which starts as the identity. Put it between two stages of a Swin, a ViT or any other model.

    Args:
        layout: the axes of the input: `"NCHW"`, `"NHWC"` as in Swin, or `"NLC"` for a ViT's tokens.
        grid: for `"NLC"`, the patches' rows and columns. Tokens before the patches, such as the class's, pass by.
        options: SEAFEC's keyword arguments, such as `scales` and `device`.

    >>> tokens = torch.randn(2, 1 + 4 * 6, 8)
    >>> torch.equal(SEAFECBlock(8, "NLC", grid=(4, 6))(tokens), tokens)
    True
    """

    def __init__(
        self, channels: int, layout: str = "NCHW", grid: tuple[int, int] | None = None, **options: Any
    ) -> None:
        super().__init__()
        if layout not in ("NCHW", "NHWC", "NLC") or (layout == "NLC") != (grid is not None):
            raise ValueError(f"layout must be 'NCHW', 'NHWC', or 'NLC' with a grid, not {layout!r} with grid={grid}")
        self.layout, self.grid = layout, grid
        self.conv = SEAFEC(channels, channels, norm=False, **options)
        self.conv.take_over(torch.zeros(channels, channels // self.conv.groups, *self.conv.kernel_size))

    def forward(self, x: Tensor) -> Tensor:
        if self.grid is None:
            return x + self.conv(x) if self.layout == "NCHW" else self._channels_last(x)
        count = self.grid[0] * self.grid[1]
        patches = self._channels_last(x[:, -count:].reshape(-1, *self.grid, self.conv.in_channels))
        return torch.cat([x[:, :-count], patches.flatten(1, 2)], 1)

    def _channels_last(self, x: Tensor) -> Tensor:
        return x + self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
