"""The two passes of `seafec.ops.layer` on a GPU. Maps are in the layer's dtype, and sums in float32."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from seafec.ops.gpu import gather, mefe, scarf, weights
from seafec.ops.gpu.launch import LANES, Pass, aligned
from seafec.ops.spec import Spec, ceil_div
from seafec.ops.torch_private import flatten_tensors

#: What an absent branch leaves unset.
ABSENT = dict.fromkeys(
    "filters project_sums tap_sums eca_sums norm_grads strips map_filters mix_matrix reduce_matrix "  # noqa: SIM905
    "fuse_sums mix_sums reduce_sums reduced_sums context_sums mixed_sums pooled_grads slices eca_parts".split()
)


def forward(spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    if [tensor.numel() for tensor in tensors] != spec.tensor_sizes():
        raise RuntimeError("a weight inside the layer was replaced by one of another size")
    with torch.cuda.device_of(x):  # Triton launches on the current device's current stream
        saved = [x.new_empty(shape, dtype=dtype) for shape, dtype in _saved_shapes(spec, x).values()]
        saved.insert(0, flatten_tensors(tensors[bool(spec.span) :]).float())
        step = _start(spec, x, tensors, saved)
        step.launch(weights.arrange, _weight_lanes(step))
        step.statistics = step.new(2 * step.norm_width)
        y = _new_map((step.batch, spec.outputs, step.out_height, step.out_width), step.dtype, x, True)
        _output(step, y.permute(0, 2, 3, 1).view(-1, spec.outputs))
        if not channels_last or y.dtype != spec.dtype:
            y = _new_map(y.shape, spec.dtype, x, channels_last).copy_(y)
        return [y, step.statistics, *saved]


infer = forward


def _output(step: Pass, y: Tensor) -> None:
    """`[MEFE's enhanced features, SCARF's columns] @ [fuse, project].T`, a slice of rows at a time."""
    if step.pitch:
        mefe.forward(step)
    if step.span:
        scarf.forward(step)
    width = step.matrix.shape[1]
    parts = scarf.slices(step, width) if step.span else [(slice(0, len(y)), torch.empty_like(step.mixed), {})]
    for rows, both, where in parts:
        if step.pitch:
            mefe.fill(step, both[:, : step.pitch], rows)
        if step.span:
            scarf.fill(step, both[:, step.pitch :], where)
        torch.mm(both, step.matrix.T, out=y[rows])


def backward(
    spec: Spec, channels_last: bool, x: Tensor, tensors: list[Tensor], saved: list[Tensor], upstream: Tensor
) -> list[Tensor]:
    with torch.cuda.device_of(x):
        step, sizes = _start(spec, x, tensors, [tensor.contiguous() for tensor in saved]), spec.parameter_sizes()
        flat, upstream = step.new(sum(sizes.values())), _as_rows(upstream, step.dtype)
        vars(step).update(_split(flat, {f"{name}_grad": size for name, size in sizes.items()}))
        step.launch(weights.arrange, _weight_lanes(step), filters=None)
        if spec.scales:
            mefe.backward(step, upstream)
        if spec.span:
            scarf.backward(step, upstream)
        step.launch(weights.collect, _weight_lanes(step))
        x_grad = _new_map(x.shape, _supported(x.dtype, x.device), x, channels_last)
        tiles = x.numel() // spec.channels, ceil_div(spec.channels, 32)
        step.launch(gather.input_gradient, *tiles, x_grad=x_grad, CHANNELS_LAST=channels_last, LANES=LANES // 4)
        return [x_grad.to(x.dtype), flat]


def empty_saved(spec: Spec, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    packed = x.new_empty(sum(spec.tensor_sizes()[bool(spec.span) :]), dtype=torch.float32)
    return [packed, *(x.new_empty(shape, dtype=dtype) for shape, dtype in _saved_shapes(spec, x).values())]


def _supported(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Cards before Ampere have no bfloat16 instructions, and torch only emulates them there."""
    lacking = dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float32 if lacking else dtype


def _pitch(spec: Spec) -> int:
    return aligned(spec.each) * len(spec.scales)


def _saved_shapes(spec: Spec, x: Tensor) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """What the backward pass reuses besides the packed weights: two maps of MEFE's, and small things."""
    batch, (height, width) = x.shape[0], map(spec.geometry.output_size, x.shape[2:])
    shapes: dict[str, Any] = {}
    if spec.span:
        taps = spec.geometry.taps
        shapes["filters"] = (ceil_div(spec.channels, 32), taps, 32 * (taps + 3)), torch.float32
        shapes["norms"] = (5, taps * spec.channels * spec.normed), torch.float32
        shapes["image_sums"] = (batch, 3 * taps * spec.channels), torch.float32
    if spec.scales:
        cells, dtype = batch * sum(spec.cells(height, width)), _supported(spec.dtype, x.device)
        shapes["map_norms"] = (3, 5, _pitch(spec)), torch.float32
        shapes["pooled"] = (cells, spec.channels), dtype
        shapes["reduced"] = shapes["context"] = (cells, _pitch(spec)), dtype
        shapes["filtered"] = shapes["mixed"] = (batch * height * width, _pitch(spec)), dtype
    return shapes


@lru_cache(1024)
def _sizes(spec: Spec, shape: torch.Size) -> dict[str, Any]:
    """Names in capitals are compiled in. `TAPS`, `CELLS` and `NINE` are ranges: comprehensions there need a tuple."""
    (batch, channels, height, width), (size, stride, padding, dilation) = shape, spec.geometry
    out_height, out_width = map(spec.geometry.output_size, shape[2:])
    # The cells that a pixel and its two neighbours read along one side: more where there are nearly as many as pixels.
    largest = max(spec.scales, default=1)
    on_grid = min(ceil_div(2 * largest, min(out_height, out_width)) + 2, max(largest, 3))
    cells = on_grid if spec.grid else 3 + (1 in spec.scales)
    common, widths = math.gcd(stride, dilation), spec.norm_widths()
    return ABSENT | {
        "batch": batch, "channels": channels, "height": height, "width": width, "outputs": spec.outputs,
        "out_height": out_height, "out_width": out_width, "stride": stride, "padding": padding, "dilation": dilation,
        "margin": spec.geometry.margin(), "phases": dilation // common, "hop": stride // common,
        "SIZE": size, "taps": size * size, "TAPS": tuple(range(size * size)), "features": channels * size * size,
        "span": spec.span, "groups": spec.groups, "grouped": channels // spec.groups, "kept": int(not spec.normed),
        "SCALES": spec.scales, "GRID": spec.grid, "CELLS": tuple(range(cells)), "NINE": tuple(range(9)),
        "each": spec.each, "share": aligned(spec.each), "pitch": _pitch(spec), "padded": aligned(channels),
        "widths": widths, "norm_width": sum(widths), "eps": spec.eps,
        "batched": spec.batched, "most_cells": batch * max(spec.cells(out_height, out_width), default=0),
    }  # fmt: skip


def _start(spec: Spec, x: Tensor, tensors: list[Tensor], saved: list[Tensor]) -> Pass:
    """A pass with its sizes, its input as a map, and room to lay its weights out."""
    dtype, packed_sizes = _supported(spec.dtype, x.device), spec.parameter_sizes() | spec.buffer_sizes()
    step = Pass(**_sizes(spec, x.shape), device=x.device, dtype=dtype, x=_as_rows(x, dtype))
    vars(step).update(_split(saved[0], packed_sizes | {"project": 0}))
    vars(step).update(zip(_saved_shapes(spec, x), saved[1:], strict=True))
    columns = step.pitch + step.features * bool(spec.span)
    step.depth = aligned(columns)
    step.matrix = step.new(spec.outputs, step.depth, dtype=dtype)[:, :columns]
    if spec.span:
        scarf.divide(step)
        step.project = tensors[0].float().contiguous()  # too large to pack
    if spec.scales:
        step.mix_matrix = step.new(step.pitch, step.pitch, dtype=dtype)
        step.map_filters = step.new(2, 9, step.pitch)
        step.reduce_matrix = step.new(step.pitch, spec.channels, dtype=dtype)
    return step


def _weight_lanes(step: Pass) -> int:
    return max(step.outputs, step.pitch) * step.features // 4 + 1


def _split(flat: Tensor, sizes: dict[str, int]) -> dict[str, Tensor | None]:
    parts = flat.split_with_sizes(list(sizes.values()))
    return {name: part if size else None for (name, size), part in zip(sizes.items(), parts, strict=True)}


def _as_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    pixels = tensor.permute(0, 2, 3, 1).to(dtype, memory_format=torch.contiguous_format)
    return pixels.contiguous().view(-1, tensor.shape[1])


def _new_map(shape: Any, dtype: torch.dtype, like: Tensor, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)
