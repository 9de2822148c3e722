"""Where a convolution's taps fall."""

from typing import NamedTuple


class Geometry(NamedTuple):
    """A square convolution's sampling grid."""

    kernel_size: int
    stride: int
    padding: int
    dilation: int

    @property
    def taps(self) -> int:
        return self.kernel_size * self.kernel_size

    def margin(self) -> int:
        """Padding beyond what keeps the size. Negative if the convolution crops."""
        return self.padding - self.dilation * (self.kernel_size // 2)

    def output_size(self, size: int) -> int:
        return (size + 2 * self.margin() + self.stride - 1) // self.stride
