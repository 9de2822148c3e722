"""What two runs must share to be compared: their flags and their data."""

import hashlib
import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common.processes import world_size

# These choose which runs are made and where, not how one goes. --likeness counts by the copies that it finds.
NOT_SETTINGS = {"variants", "seeds", "out", "workers", "likeness"}


def digest(files: Iterable[Path]) -> str:
    """A fingerprint of the files' names and bytes that survives a move of their folder."""
    paths = sorted({os.path.abspath(file) for file in files})
    root = os.path.commonpath(paths) if paths else ""
    total = hashlib.sha256()
    for path in paths:
        total.update(os.fsencode(os.path.relpath(path, root)))
        content = hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(2**24):  # a mosaic may not fit in memory
                content.update(chunk)
        total.update(content.digest())
    return total.hexdigest()[:16]


def settings_of(args: Namespace, data: Iterable[Path], copies: int) -> dict[str, Any]:
    """Every flag that shapes a run, as JSON values. Files count by their content, not their place."""
    flags = {
        f"--{name.replace('_', '-')}": _plain(value) for name, value in vars(args).items() if name not in NOT_SETTINGS
    }
    flags["--device"] = str(args.device).partition(":")[0]
    facts = {"the data's fingerprint": digest(data), "the number of processes": world_size()}
    return flags | facts | {"the number of copied photos": copies or None}  # they shape the split


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return digest([value]) if value.is_file() else "a folder"
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    names = sorted(name for name in stored.keys() | current.keys() if stored.get(name) != current.get(name))
    return [f"{name} was {stored.get(name)} and is now {current.get(name)}" for name in names]
