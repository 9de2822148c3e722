"""What the check's child process does: compare a backend with the reference path, and time both beside `Conv2d`."""

import copy
import itertools
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import seafec
from seafec.check import parity, timing
from seafec.ops.gpu.record import is_interpreted


class Case(NamedTuple):
    shape: tuple[int, ...]
    outputs: int
    options: dict[str, Any]
    dtype: torch.dtype = torch.float32
    kept: bool = False
    channels_last: bool = False

    def __str__(self) -> str:
        words = [f"{'x'.join(map(str, self.shape))} to {self.outputs}", *(f"{k} {v}" for k, v in self.options.items())]
        words += ["kept" if self.kept else "reset", *["channels-last"] * self.channels_last]
        return ", ".join([*words, str(self.dtype).removeprefix("torch.")])

    def layer(self, device: torch.device) -> seafec.SEAFEC:
        layer = seafec.SEAFEC(self.shape[1], self.outputs, norm=not self.kept, **self.options)
        return parity.randomized(layer).to(device)

    def arranged(self, x: Tensor) -> Tensor:
        """As a model's inner layer receives it."""
        return x.to(self.dtype, memory_format=torch.channels_last if self.channels_last else torch.contiguous_format)

    @property
    def autocast(self) -> torch.dtype | None:
        return None if self.dtype == torch.float32 else self.dtype


GEOMETRIES = [
    Case((4, 32, 20, 17), 32, {}),
    Case((4, 25, 29, 23), 43, {"stride": 2, "scales": (3, 7, 11)}),
    Case((4, 36, 21, 19), 24, {"dilation": 3, "padding": 1, "groups": 2}),
    Case((5, 16, 31, 27), 70, {"kernel_size": 1, "stride": 2, "pooling": "grid"}),
]
#: Enough threads to fill a card and expose races, and in float32 more than one slice.
LARGE = Case((40, 64, 56, 56), 64, {})
#: Three stages of a ResNet-18, and a YOLO block.
TIMED = [
    Case((32, 64, 56, 56), 64, {}, kept=True),
    Case((32, 128, 28, 28), 256, {"stride": 2}),
    Case((32, 512, 7, 7), 512, {}, kept=True, channels_last=True),
    Case((16, 32, 80, 80), 32, {"scales": (3, 7, 11)}, channels_last=True),
]
#: Triton's interpreter takes seconds even for this.
TINY = Case((4, 3, 3, 1), 2, {"kernel_size": 1, "scales": (2,)})


def run(backend: str, device: torch.device, parent: Connection) -> None:
    """Send `parent` the number of steps, then each step's label as it starts, any timings, and the fault or ""."""
    try:
        compared, timed = _cases(backend, device)
        parent.send(("steps", len(compared) + len(timed)))
        for case in compared:
            parent.send(("step", str(case)))
            if fault := compare(case, backend, device):
                return parent.send(("end", f"the kernels are wrong on {case}: {fault}"))
        if backend == "numba":
            _compare_msea_net()
        for case in timed:
            parent.send(("step", f"timing {case}"))
            parent.send(("times", (case, _time(case, backend, device))))
        parent.send(("end", ""))
    except Exception as error:
        parent.send(("error", f"{type(error).__name__}: {str(error).strip()[-500:]}"))


def _cases(backend: str, device: torch.device) -> tuple[list[Case], list[Case]]:
    if backend == "numba":  # it computes in float32 whatever the dtype
        return list(_variants(GEOMETRIES, [torch.float32])), []
    if is_interpreted():
        return [TINY, TINY._replace(dtype=torch.float16, kept=True, channels_last=True)], [TINY]
    dtypes = [torch.float32, torch.float16] + [torch.bfloat16] * (torch.cuda.get_device_capability(device) >= (8, 0))
    return list(_variants([*GEOMETRIES, LARGE], dtypes)), [case._replace(dtype=d) for d in dtypes for case in TIMED]


def _variants(cases: list[Case], dtypes: list[torch.dtype]) -> Iterator[Case]:
    for dtype, case, kept, channels_last in itertools.product(dtypes, cases, (False, True), (False, True)):
        yield case._replace(dtype=dtype, kept=kept, channels_last=channels_last)


def compare(case: Case, backend: str, device: torch.device) -> str:
    """Say what `backend` gets wrong against the reference path in float64, or return ""."""
    torch.manual_seed(0)
    layer, large = case.layer(device), case.shape == LARGE.shape
    exact = copy.deepcopy(layer).double()
    x = case.arranged(torch.randn(case.shape, device=device) if large else parity.off_the_kinks(exact, case.shape))
    # In 16 bits, or among millions, rounding flips some ReLUs, and either slope is right. That moves gradients by
    # about the root of the share flipped. The small float32 cases flip none, and so hold the arithmetic strictly.
    eps = torch.finfo(case.dtype).eps
    limits = max(parity.OUTPUT, 2 * eps), 3 * max(eps, 2**-10) ** 0.5 if case.autocast or large else parity.GRADIENT
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, peer = _results("reference", exact, x.double(), None), _results("reference", layer, x, case.autocast)
        first = _results(backend, layer, x, case.autocast)
        found = dict(parity.mismatches(first, expected, peer, *limits))
        for _ in range(0 if found else 4 if x.is_cuda else 1):
            again = _results(backend, layer, x, case.autocast)
            found |= {name: "not the same twice" for name in first if not torch.equal(first[name], again[name])}
    torch.set_float32_matmul_precision(precision)
    return "; ".join(f"{name} is {fault}" for name, fault in list(found.items())[:3])


def _results(backend: str, layer: nn.Module, x: Tensor, autocast: torch.dtype | None) -> parity.Results:
    layer = copy.deepcopy(layer)
    with seafec.backend(backend):
        results = parity.step(layer, x, autocast)
        with torch.no_grad(), torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            return results | {"inference": layer.eval()(x)}


def _compare_msea_net() -> None:
    """It has kernels of its own on the CPU."""
    net, x = seafec.MSEANet(2), torch.randn(2, 3, 64, 64)
    expected = _results("reference", copy.deepcopy(net).double(), x.double(), None)
    peer, ours = (_results(backend, net, x, None) for backend in ("reference", "auto"))
    if found := parity.mismatches(ours, expected, peer, gradient=5e-2):  # too many ReLUs and pools to keep off them all
        raise RuntimeError(f"MSEA-Net is wrong: {next(iter(found.items()))}")


def _time(case: Case, backend: str, device: torch.device) -> dict[str, float]:
    """The seconds of a forward and a backward pass."""
    layer, x = case.layer(device), case.arranged(torch.randn(case.shape, device=device))
    conv = nn.Conv2d(case.shape[1], case.outputs, **layer.geometry._asdict(), bias=False, device=device)
    upstream = case.arranged(torch.randn_like(conv(x.float())))
    step = timing.gradients(layer, x, upstream, case.autocast)
    runs = {"fused": seafec.backend(backend)(step), "reference": seafec.backend("reference")(step)}
    runs["Conv2d"] = timing.gradients(conv, x, upstream, case.autocast)
    for run in runs.values():
        run()
    return timing.median_seconds(runs, 0 if is_interpreted() else 1.0, device)
