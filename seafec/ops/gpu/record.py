"""What `seafec check` found on a card, kept in one file for each card, driver, torch and seafec."""

import ctypes
import hashlib
import json
import os
from pathlib import Path

import torch

import seafec


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def setup(device: torch.device) -> dict[str, str]:
    """What a record holds for, apart from Triton, whose version is read only once a record is found."""
    card = "Triton's interpreter" if is_interpreted() else torch.cuda.get_device_name(device)
    # Installs from git share a version number, so the kernels' own text counts too.
    kernels = _digest(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))
    versions = {"torch": str(torch.__version__), "seafec": seafec.__version__}
    return {"card": card, "driver": driver_version(), **versions, "kernels": kernels}


def path(device: torch.device) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("SEAFEC_CACHE") or cache / "seafec")
    return folder / f"check-{_digest(json.dumps(setup(device)).encode())}.json"


def write(device: torch.device, fault: str) -> Path:
    """Record why `auto` should leave the kernels, or "" if it should take them."""
    import triton

    file, found = path(device), {"triton": triton.__version__, "passed": not fault, "fault": fault}
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_suffix(f".{os.getpid()}")  # so that no reader sees half a record
    unfinished.write_text(json.dumps(setup(device) | found, indent=2))
    return unfinished.replace(file)


def why_unproven(device: torch.device) -> str:
    file, again = path(device), "Run `seafec check` again"
    try:
        record = json.loads(file.read_bytes())
        if not setup(device).items() <= record.items():
            raise ValueError("it is of another setup")
        if record["passed"] is not True:
            return f"`seafec check` found that {record['fault']}"
        import triton

        changed = record["triton"] != triton.__version__
    except (FileNotFoundError, NotADirectoryError):
        return "its fused kernels are unproven here. Run `seafec check` once to test them and turn them on"
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except (OSError, ValueError, KeyError, AttributeError) as error:
        return f"the record {file} is damaged ({type(error).__name__}: {error}). {again}"
    return f"Triton has changed since it was checked. {again}" if changed else ""


def driver_version() -> str:
    """NVIDIA's, such as 550.54.15. torch has no call for it."""
    text = ctypes.create_string_buffer(80)
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
    except OSError:
        return "unknown"
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        nvml.nvmlShutdown()
    return text.value.decode() or "unknown"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
