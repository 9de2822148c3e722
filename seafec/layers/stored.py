"""How a layer is pickled, so that old files do not depend on the classes inside it."""

import copy
from typing import Any

from torch import Tensor, nn

from seafec.ops.unmodified import Checked, why_modified

FORMAT = 1
_PARTS = ("_modules", "_parameters", "_buffers")


class StoredModule(Checked):
    """Pickles as its public class, its arguments, its tensors and a format version."""

    def norm_settings(self) -> dict[str, dict[str, Any]]:
        """What hosts change on the norms inside, and no `state_dict` holds."""
        return {
            name: {"eps": norm.eps, "momentum": norm.momentum}
            for name, norm in self.named_modules()
            if isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm)
        }

    def apply_norm_settings(self, settings: dict[str, dict[str, Any]]) -> None:
        for name, values in settings.items():
            norm = self.get_submodule(name)
            norm.eps, norm.momentum = values["eps"], values["momentum"]

    def __getstate__(self) -> dict[str, Any]:
        attributes = super().__getstate__()
        # What cannot be rebuilt from the arguments goes in as it is: a subclass, or other children or tensors.
        synchronised = any(isinstance(part, nn.SyncBatchNorm) for part in self.modules())
        if type(self) is not self.stock_class or why_modified(self) or synchronised:
            return attributes
        blank = type(self)(**self.arguments(), device="meta")
        if self._tensors().keys() != blank._tensors().keys():
            return attributes
        ours = vars(blank).keys() - vars(nn.Module()).keys()
        return {
            "format": FORMAT,
            "arguments": self.arguments(),
            "tensors": self._tensors(),
            "norms": self.norm_settings(),
            "training": {name: module.training for name, module in self.named_modules()},
            "attributes": {name: value for name, value in attributes.items() if name not in (*ours, *_PARTS)},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_modules" in state:
            return super().__setstate__(state)
        check_format(state["format"], f"this {type(self).__name__}")
        type(self).__init__(self, **state["arguments"], device="meta")
        for name, tensor in state["tensors"].items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, tensor)
        self.apply_norm_settings(state["norms"])
        for name, training in state["training"].items():
            self.get_submodule(name).training = training
        vars(self).update(state["attributes"])

    def __copy__(self) -> "StoredModule":
        twin = object.__new__(type(self))
        vars(twin).update(nn.Module.__getstate__(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredModule":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin

    def _tensors(self) -> dict[str, Tensor]:
        return dict([*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)])


def check_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise ValueError(f"{what} was stored in format {version}, and this seafec reads up to {FORMAT}: upgrade seafec")
