"""Safetensors files that carry the recipe for patching a stock model."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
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
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        save_file(tensors, partial, {"format": "pt", "seafec": json.dumps({"format": FORMAT, "layers": recipe})})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Patch the stock `model` as the saved one was, load the weights and return it.

    A model that is already patched the same way just takes the weights. On any error the model is untouched.
    """
    recipe, tensors = _read(path)
    host = _unwrapped(model)
    registry.load_adapters(host)
    convs = dict(named_convs(host))
    try:
        layers = _build(recipe, convs)
        with swapped(host, layers):
            _check_tensors(host.state_dict(), tensors)
            registry.finish(host)
    except ValueError as error:
        raise ValueError(f"{path} does not fit this {type(host).__name__}: {error}") from error
    for name, layer in layers.items():
        layer.apply_norm_settings(recipe[name]["norms"])
    host.load_state_dict(tensors, assign=any(parameter.is_meta for parameter in host.parameters()))
    return model


def _read(path: str | os.PathLike[str]) -> tuple[Recipe, dict[str, Tensor]]:
    try:
        with safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if "seafec" not in metadata:
                raise ValueError(f"{path} holds no patch recipe: it was not written by seafec.save")
            header = json.loads(metadata["seafec"])
            check_format(header["format"], str(path))
            return header["layers"], {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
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
