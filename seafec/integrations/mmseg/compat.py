"""What stops upstream MMSegmentation 1.2 on current Python and torch. Import this before `mmseg`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

import seafec.integrations.mmengine  # noqa: F401


class _MissingOps(ModuleType):
    """Has every compiled op that mmcv asks for, and raises when one is called."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f"mmcv's compiled op {name} is not part of mmcv-lite. Use a module that does without it "
                "(DiceFocalLoss for FocalLoss, say), or install a full build of mmcv."
            )

        return missing


def _import_ops_without_extension() -> None:
    """mmseg imports `mmcv.ops`, though few of its models call a compiled op."""
    if importlib.util.find_spec("mmcv._ext") is not None:
        return
    sys.modules["mmcv._ext"] = _MissingOps("mmcv._ext")
    try:
        importlib.import_module("mmcv.ops")
    finally:
        del sys.modules["mmcv._ext"]  # so that mmengine still sees that the ops are absent


def _history_statistic(owner: object, name: str) -> Any:
    """All that a checkpoint needs of `getattr`. The real one would let a file reach any object."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise ValueError(f"This checkpoint asks for the attribute {name!r} of {owner!r}, which is not allowed.")
    return getattr(HistoryBuffer, name)


def _allow_training_logs() -> None:
    """Checkpoints hold the training log as numpy arrays, which `weights_only=True` refuses unless told."""
    builders = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
    numbers = np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"
    allowed: list[Any] = [HistoryBuffer, (_history_statistic, "builtins.getattr"), np.ndarray, np.dtype]
    allowed += [type(np.dtype(code)) for code in numbers]
    # numpy 1 and 2 pickle the same functions under different paths.
    allowed += [(f, f"numpy.{core}.multiarray.{f.__name__}") for f in builders for core in ("core", "_core")]  # type: ignore[union-attr]
    torch.serialization.add_safe_globals(allowed)


_import_ops_without_extension()
_allow_training_logs()
