"""What `patch` did, as a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Replacement(NamedTuple):
    name: str
    layer: str
    parameters_before: int
    parameters_after: int


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Iterates over the replaced modules. The counts on the report itself are the whole model's."""

    replacements: tuple[Replacement, ...]
    weights: str
    parameters_before: int
    parameters_after: int
    #: In convolutions and matrix products, for the example. None without one.
    multiply_adds_before: int | None = None
    multiply_adds_after: int | None = None

    def __iter__(self) -> Iterator[Replacement]:
        return iter(self.replacements)

    def __len__(self) -> int:
        return len(self.replacements)

    def __repr__(self) -> str:
        rows = [*self.replacements, Replacement("whole model", "", self.parameters_before, self.parameters_after)]
        if self.multiply_adds_before is not None and self.multiply_adds_after is not None:
            rows.append(Replacement("multiply-adds", "", self.multiply_adds_before, self.multiply_adds_after))
        width = max(len(row.name) for row in rows)
        lines = [f"{'module':<{width}}  {'layer':<6}  {'parameters':>15}  {'after':>15}"]
        lines += [f"{name:<{width}}  {layer:<6}  {before:>15,}  {after:>15,}" for name, layer, before, after in rows]
        outcome = "weights kept" if self.weights == "keep" else "weights reset"
        return "\n".join([*lines, f"{len(self)} replaced, {outcome}"])
