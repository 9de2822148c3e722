"""Refuse an Ultralytics that the adapter cannot hook, before anything in it is changed."""

import inspect
import pkgutil
import re

OLDEST = (8, 3, 253)
NEWEST_TRIED = "8.4.190"

#: What the adapter wraps, with the leading parameters that it relies on.
HOOKED = {
    "ultralytics.nn.tasks:parse_model": ["d", "ch", "verbose"],
    "ultralytics.nn.tasks:BaseModel.load": ["self", "weights"],
    "ultralytics.engine.model:Model.train": ["self"],
    "ultralytics.engine.model:Model.tune": ["self"],
    "ultralytics.engine.trainer:BaseTrainer.build_optimizer": ["self"],
    "ultralytics.utils.dist:generate_ddp_file": ["trainer"],
    "ultralytics.utils.torch_utils:get_flops": ["model", "imgsz"],
}


def check_version() -> None:
    import ultralytics

    version = ultralytics.__version__
    advice = f'Run `pip install "ultralytics>={".".join(map(str, OLDEST))},<={NEWEST_TRIED}"`.'
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST:
        raise ImportError(f"ultralytics {version} is too old for seafec. {advice}")
    for target, expected in HOOKED.items():
        try:
            found = list(inspect.signature(pkgutil.resolve_name(target)).parameters)
        except (ImportError, AttributeError, TypeError):
            found = []
        if found[: len(expected)] != expected:
            raise ImportError(f"seafec cannot hook ultralytics {version}: {target} is gone or has changed. {advice}")
