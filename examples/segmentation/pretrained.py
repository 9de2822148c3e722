"""ImageNet weights for the ResNet, in a file that MMEngine can load."""

from argparse import Namespace
from pathlib import Path
from pickle import UnpicklingError

import torch
from huggingface_hub import hf_hub_download
from mmseg.models import ResNet
from safetensors import SafetensorError
from safetensors.torch import load_file


def write_backbone_weights(args: Namespace, path: Path) -> None:
    source = args.weights or _download(f"timm/resnet{args.depth}.a1_in1k")
    try:
        safe = source.suffix == ".safetensors"
        state = load_file(source) if safe else torch.load(source, map_location="cpu", weights_only=True)
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{source} cannot be read as a file of weights.") from error
    state = state.get("state_dict", state)
    with torch.device("meta"):
        expected = ResNet(args.depth).state_dict()
    # MMEngine would log a mismatch and train from random weights.
    for name, tensor in expected.items():
        if tensor.dim() and (name not in state or state[name].shape != tensor.shape):
            raise ValueError(f"{source} is not timm's or torchvision's ResNet-{args.depth}: {name} does not fit.")
    torch.save({name: state[name] for name in expected if name in state}, path)


def _download(repository: str) -> Path:
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except OSError as error:
        raise OSError(f"{repository} could not be downloaded. Give --weights FILE, or --scratch.") from error
