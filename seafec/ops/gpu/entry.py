"""The two passes of `seafec.ops.layer` on a GPU. The kernels read every weight from one packed vector."""

from functools import reduce

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from seafec.ops.gpu import layer
from seafec.ops.spec import ALIGNMENT, Spec, round_up


def forward(spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    packed = _flatten_dense_tensors(tensors)
    return [*layer.forward(spec, channels_last, x, packed), packed]


def backward(
    spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor], kept: list[Tensor], upstream: Tensor
) -> list[Tensor]:
    arena, packed = kept
    return layer.backward(spec, channels_last, x, packed, arena, upstream)


def empty_kept(spec: Spec, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    buffers = spec.kept(x.shape[0], *map(spec.geometry.output_size, x.shape[2:])).values()
    arena = x.new_empty(sum(round_up(size * dtype.itemsize, ALIGNMENT) for size, dtype in buffers), dtype=torch.uint8)
    return [arena, x.new_empty(sum(tensor.numel() for tensor in tensors), dtype=weights_dtype(tensors))]


def weights_dtype(tensors: list[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
