"""LoRA on a network's dense convolutions: the usual way to adapt a frozen model, and so a rival of the layers."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class LowRankUpdate(nn.Module):
    """`weight + up @ down`, which starts as `weight`."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        inputs = weight[0].numel()
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(len(weight), rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.up @ self.down).view_as(weight)


def add_lora(network: nn.Module, rank: int) -> None:
    """Freeze each dense conv outside the head, and give it an update to train."""
    head = set(network.get_classifier().modules())  # type: ignore[operator]
    for conv in list(network.modules()):
        if isinstance(conv, nn.Conv2d) and conv.groups == 1 and conv not in head:
            parametrize.register_parametrization(conv, "weight", LowRankUpdate(conv.weight.requires_grad_(False), rank))


def merge_lora(network: nn.Module) -> None:
    """Add the updates to the weights, which leaves a stock network."""
    for conv in list(network.modules()):
        if parametrize.is_parametrized(conv, "weight"):
            parametrize.remove_parametrizations(conv, "weight")
