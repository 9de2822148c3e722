"""One layer against its literal form, and against the conv that it replaces."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from benchmarks.suite.race import OURS, REFERENCE, Race, Row, Settings, gradients, inference
from benchmarks.suite.runtimes import exported
from seafec import MEFE, SCARF, SEAFEC, backend
from tests.twins import literal_twin, randomized


class Case(NamedTuple):
    batch: int
    channels: int
    outputs: int
    height: int
    width: int
    options: dict[str, Any] = {}  # noqa: RUF012
    channels_last: bool = False
    note: str = ""

    def __str__(self) -> str:
        extras = [f"{name} {value}" for name, value in self.options.items()] + ["channels-last"] * self.channels_last
        sizes = f"{self.batch}x{self.channels}x{self.height}x{self.width} to {self.outputs}"
        return ", ".join(filter(None, [sizes, *extras, self.note]))

    def input(self) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return torch.randn(self.batch, self.channels, self.height, self.width).to(memory_format=layout)


#: From the papers' models. Each is timed with kept and with reset weights.
PAPER_CASES = [
    Case(1, 16, 16, 160, 160),
    Case(1, 64, 64, 56, 56),
    Case(8, 64, 64, 56, 56),
    Case(8, 64, 128, 56, 56, {"stride": 2}),
    Case(1, 256, 256, 14, 14),
    Case(1, 512, 512, 60, 60),
]
#: These and the random ones take the two structures in turn.
VARIANT_CASES = [
    Case(1, 256, 256, 60, 60, {"dilation": 12}),
    Case(4, 128, 128, 28, 28, {"groups": 32}),
    Case(4, 32, 32, 40, 40, {"kernel_size": 5}),
    Case(1, 32, 16, 80, 80, channels_last=True),
]


def cases(settings: Settings) -> list[tuple[Case, str]]:
    random, drawn = settings.random("layers"), []
    for index in range(2 if settings.quick else 4):
        channels = random.randint(4, 12) if settings.quick else round(2 ** random.uniform(4, 8))
        side, stride = 24 if settings.quick else 450 / channels**0.5, random.choice([1, 1, 2])
        # The literal layer exports only with sides that the stride divides and that hold the largest window.
        height, width = (stride * round(side * random.uniform(0.6, 1.4) / stride) for _ in range(2))
        outputs, options = round(channels * random.uniform(0.6, 1.4)), {"stride": stride} if stride > 1 else {}
        drawn.append(Case(random.randint(2, 4), channels, outputs, height, width, options, index >= 2, "random"))
    alternating = [(case, ("kept", "reset")[index % 2]) for index, case in enumerate(drawn + VARIANT_CASES)]
    if settings.quick:
        return alternating[: len(drawn)]
    return [(case, weights) for case in PAPER_CASES for weights in ("kept", "reset")] + alternating


def build(case: Case, weights: str, kind: Any = SEAFEC) -> Any:
    structure = {} if kind is MEFE else {"norm": weights == "reset"}
    return randomized(kind(case.channels, case.outputs, **case.options, **structure)).eval()


def seafec_races(settings: Settings) -> Iterator[Race]:
    for case, weights in cases(settings):
        ours, x = build(case, weights), case.input()
        conv = nn.Conv2d(case.channels, case.outputs, **ours.geometry._asdict(), groups=ours.groups, bias=False)
        modules = {"Conv2d": conv, OURS: ours, "eager": literal_twin(ours)}
        if settings.compile_all or (case in PAPER_CASES and weights == "reset"):
            torch.compiler.reset()
            # One compilation then serves every number of threads.
            options: dict[str, Any] = {"cpp.dynamic_threads": True}
            modules["compiled"] = torch.compile(copy.deepcopy(modules["eager"]), dynamic=False, options=options)
        contenders = {name: inference(module, x) for name, module in modules.items()}
        contenders["DeformConv2d"] = inference(_deformable(ours), x)
        yield Race("SEAFEC", str(case), weights, "inference", contenders | exported(modules["eager"], x))
        upstream = torch.randn_like(contenders["Conv2d"]())
        contenders = {name: gradients(module.train(), x, upstream) for name, module in modules.items()}
        contenders[REFERENCE] = backend("reference")(gradients(copy.deepcopy(ours), x, upstream))
        yield Race("SEAFEC", str(case), weights, "training", contenders)


def branch_races(settings: Settings) -> Iterator[Race]:
    for case, weights in [pair for pair in cases(settings) if pair[0].note][:2]:
        for kind in (SCARF, MEFE):
            ours, x = build(case, weights, kind), case.input()
            modules = {OURS: ours, "eager": literal_twin(ours)}
            contenders = {name: inference(module, x) for name, module in modules.items()}
            yield Race(kind.__name__, str(case), weights, "inference", contenders)
            upstream = torch.randn_like(contenders[OURS]())
            contenders = {name: gradients(module.train(), x, upstream) for name, module in modules.items()}
            yield Race(kind.__name__, str(case), weights, "training", contenders)


def export_races(settings: Settings) -> Iterator[Race]:
    """Our layer's ONNX graph against the literal layer's, in the same runtime."""
    for case, weights in [pair for pair in cases(settings) if pair[0].note or pair[0] in PAPER_CASES[:2]]:
        ours, x = build(case, weights), case.input()
        literal = exported(literal_twin(ours), x)
        for runtime, run in exported(ours, x).items():
            yield Race("exported SEAFEC", str(case), weights, runtime, {OURS: run, "literal": literal[runtime]})


def saved_bytes(settings: Settings) -> Iterator[Row]:
    case = Case(2, 8, 8, 12, 12) if settings.quick else PAPER_CASES[2]
    for weights in ("kept", "reset"):
        ours, x = build(case, weights).train(), case.input().requires_grad_()
        for name, layer in {OURS: ours, "eager": literal_twin(ours)}.items():
            yield Row("saved for backward", str(case), weights, "training", 1, name, inputs_saved(layer, x), "inputs")


def inputs_saved(layer: nn.Module, x: Tensor) -> float:
    """The bytes that autograd holds after a forward pass, over those of the input."""
    held: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    return sum(held.values()) / x.nbytes


def _deformable(like: SEAFEC) -> Any:
    offsets = nn.Conv2d(like.in_channels, 2 * like.geometry.taps, *like.geometry)
    conv = DeformConv2d(like.in_channels, like.out_channels, *like.geometry, like.groups, bias=False)
    return lambda x: conv(x, offsets(x))
