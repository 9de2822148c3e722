"""Literal layers with the weights of ours, for parity tests and benchmarks."""

import copy

import torch
from torch import nn

from seafec import MEFE, SCARF, SEAFEC
from seafec.check.parity import randomized
from seafec.patching.targets import named_convs
from tests import literal

__all__ = ["literal_model", "literal_tensors", "literal_twin", "randomized"]


def literal_tensors(layer, tensors=None, *, offsets=True):
    """`tensors`, named as in our layer's state_dict, under the literal layer's names and in its layout.

    Gradients take `offsets=False`, since a constant start does not change them.
    """
    tensors = layer.state_dict() if tensors is None else tensors
    if isinstance(layer, SEAFEC):
        result = {"logit": tensors["logit_offset"] + (tensors["start_logit"] if offsets else 0)}
        for name in ("scarf", "mefe"):
            inner = {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(name)}
            converted = literal_tensors(getattr(layer, name), inner, offsets=offsets)
            result.update({f"{name}.{key}": value for key, value in converted.items()})
        return result | ({"bias": tensors["bias"]} if "bias" in tensors else {})
    return _scarf_tensors(layer, tensors, offsets) if isinstance(layer, SCARF) else _mefe_tensors(layer, tensors)


def _scarf_tensors(layer, tensors, offsets):
    k, result = layer.kernel_size[0], dict(tensors)
    result["project.weight"] = tensors["project.weight"].reshape(layer.out_channels, k, k, -1).permute(0, 3, 1, 2)
    if layer.norm is None and offsets:
        identity = torch.eye(k * k).repeat(layer.in_channels, 1).view(-1, 1, k, k)
        result["expand.weight"] = tensors["expand.weight"] + identity.to(tensors["expand.weight"])
        result["act.weight"] = tensors["act.weight"] + 1
    return result


def _mefe_tensors(layer, tensors):
    context = {"reduce": "0.0", "reduce_norm": "0.1", "spread": "1.0", "spread_norm": "1.1"}
    refine = {"edge": 0, "mix": 1, "norm": 2}
    result = {}
    for key, value in tensors.items():
        part, *rest = key.split(".")
        if part == "context":
            result[f"context.{list(layer.context).index(rest[0])}.{context[rest[1]]}.{rest[2]}"] = value
        elif part in refine:
            for index in range(len(layer.scales)):
                piece = value.chunk(len(layer.scales))[index] if value.dim() else value
                result[f"refine.{index}.{refine[part]}.{rest[0]}"] = piece
        else:
            result[key] = value
    return result


def literal_twin(layer):
    """The literal layer that computes what `layer` does, each norm in its mode. Its SCARF and MEFE have no bias."""
    sizes = layer.in_channels, layer.out_channels, *layer.geometry
    with torch.random.fork_rng(devices=[]):
        if isinstance(layer, SCARF):
            twin = literal.SCARF(*sizes, layer.groups, layer.norm is not None)
        elif isinstance(layer, MEFE):
            twin = literal.MEFE(*sizes, layer.scales, layer.pooling)
        else:
            norm = layer.scarf.norm is not None
            options = layer.mefe.scales, layer.mefe.pooling, layer.start_alpha, norm
            twin = literal.SEAFEC(*sizes, layer.groups, layer.bias is not None, *options)
            twin.gain = 1.0 if norm else 1 / layer.start_logit.double().sigmoid().item()
    twin.to(next(layer.parameters())).load_state_dict(literal_tensors(layer))
    modes = {
        name: torch.full_like(value, layer.get_submodule(name.rpartition(".")[0]).training)
        for name, value in layer.state_dict().items()
    }
    twin.train(layer.training)
    for name, mode in literal_tensors(layer, modes).items():
        if name.endswith("num_batches_tracked"):
            twin.get_submodule(name.rpartition(".")[0]).train(bool(mode))
    return twin


def literal_model(model):
    """A copy of a patched model with literal layers in place of ours."""
    twin = copy.deepcopy(model)
    for name, layer in list(named_convs(twin)):
        if not isinstance(layer, nn.Conv2d):
            parent, _, child = name.rpartition(".")
            setattr(twin.get_submodule(parent), child, literal_twin(layer))
    return twin
