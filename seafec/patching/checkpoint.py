"""Safetensors files that carry the recipe for patching a stock model."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from seafec.layers.base import ConvLike
from seafec.layers.stored import FORMAT, check_format
from seafec.layers.takeover import conv_arguments, match_state
from seafec.patching import registry
from seafec.patching.patch import LAYERS, swapped
from seafec.patching.targets import Convs, named_convs

Recipe = dict[str, dict[str, Any]]


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the weights of `model`, with the name and arguments of each of its SEAFEC layers as metadata."""
    model = _unwrapped(model)
    recipe = {name: _describe(layer) for name, layer in named_convs(model) if isinstance(layer, ConvLike)}
    # Copies, because safetensors refuses tensors that share memory or are channels-last.
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
    }
    metadata = {"format": "pt", "seafec": json.dumps({"format": FORMAT, "layers": recipe})}
    _write(Path(path), safetensors.torch.save(tensors, metadata))


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Patch the stock `model` as the saved one was, load the weights and return it.

    A model that is already patched the same way just takes the weights. On any error the model is untouched.
    """
    recipe, tensors = _read(path)
    host = _unwrapped(model)
    registry.load_adapters(host)
    try:
        with _restored_on_error(host):
            layers = _build(recipe, dict(named_convs(host)))
            with swapped(host, layers):
                _check_tensors(host.state_dict(), tensors)
                registry.finish(host)
            for name, layer in layers.items():
                layer.apply_norm_settings(recipe[name]["norms"])
            state = host.state_dict()  # with the modules' versions, without which torchvision's MNASNet refuses it
            state.update(tensors)
            host.load_state_dict(state, assign=any(parameter.is_meta for parameter in host.parameters()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # the last three: a recipe that was edited
        cause = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"{path} does not fit this {type(host).__name__}: {cause}") from error
    return model


@contextmanager
def _restored_on_error(model: nn.Module) -> Iterator[None]:
    """Put back every module's children, attributes and values if the block raises, wherever it has got to."""
    parts = "_modules", "_parameters", "_buffers"
    attributes = [(own, own | {part: own[part].copy() for part in parts}) for own in map(vars, model.modules())]
    values = [(tensor, tensor.to("cpu", copy=True)) for tensor in model.state_dict().values() if not tensor.is_meta]
    try:
        yield
    except BaseException:
        for own, before in attributes:
            own.clear()
            own.update(before)
        with torch.inference_mode():  # in which any tensor can be written
            for tensor, value in values:
                if not torch.equal(tensor.cpu(), value):
                    tensor.copy_(value)
        raise


def _write(path: Path, content: bytes) -> None:
    """As `open` would, with links followed and permissions kept, except that a failure leaves the old file whole."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch()
        if path.exists():
            shutil.copymode(path, partial)
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: str | os.PathLike[str]) -> tuple[Recipe, dict[str, Tensor]]:
    try:
        with safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if "seafec" not in metadata:
                raise ValueError(f"{path} holds no patch recipe: it was not written by seafec.save")
            header = json.loads(metadata["seafec"])
            check_format(header["format"], str(path))
            return header["layers"], {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is cut short, or is not a file from seafec.save ({error})") from error


def _describe(layer: ConvLike) -> dict[str, Any]:
    kind = next(name for name, cls in LAYERS.items() if isinstance(layer, cls))
    return json.loads(json.dumps({"layer": kind, "arguments": layer.arguments(), "norms": layer.norm_settings()}))


def _build(recipe: Recipe, convs: Convs) -> dict[str, ConvLike]:
    for name, conv in convs.items():
        if isinstance(conv, ConvLike) and name not in recipe:
            raise ValueError(f"the model is patched with another recipe: the file has a plain conv at {name}")
    built: dict[nn.Module, ConvLike] = {}
    for name, entry in recipe.items():
        if name not in convs:
            raise ValueError(f"its recipe patches {name}, and the model has no conv of that name")
        conv = convs[name]
        if isinstance(conv, ConvLike):
            built[conv] = conv
        elif conv not in built:
            built[conv] = LAYERS[entry["layer"]](**{**entry["arguments"], **conv_arguments(conv)})
            match_state(built[conv], conv)
        described = _describe(built[conv])
        ours, theirs = ({"layer": side["layer"], **side["arguments"]} for side in (described, entry))
        for key, value in theirs.items():
            if ours[key] != value:
                raise ValueError(f"its recipe has {key}={value!r} at {name}, and the model has {ours[key]!r}")
    return {name: built[convs[name]] for name in recipe}


def _check_tensors(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> None:
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs:
            raise ValueError(f"only the {'model' if name in ours else 'file'} has {name}")
        if ours[name].shape != theirs[name].shape:
            raise ValueError(
                f"{name} is {tuple(theirs[name].shape)} in the file, {tuple(ours[name].shape)} in the model"
            )


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and the data-parallel wrappers, whose prefixes a stock model lacks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)
