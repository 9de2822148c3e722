"""Any encoder-decoder, with named convs replaced by our layers."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.dist import get_world_size
from mmengine.logging import print_log
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from torch import Tensor, nn

import seafec
from seafec.patching.patch import build_layer
from seafec.patching.targets import named_convs


@MODELS.register_module()
class SEAFECEncoderDecoder(EncoderDecoder):
    """`EncoderDecoder`, with `patch` as the arguments of `seafec.patch`: `patch=dict(targets="aspp")`.

    The runner hands the parameters to the optimiser and to DDP before it initialises or loads any, so the layers are
    put in at once. Weights meant for the stock model reach them later, by way of the convs that they replaced.
    """

    def __init__(self, *args: Any, patch: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recipe = {key: value for key, value in patch.items() if key != "targets"}
        stock = {name: conv for name, conv in named_convs(self) if isinstance(conv, nn.Conv2d)}
        with torch.random.fork_rng(devices=[]):  # a seed then gives the same weights and batches as without the patch
            report = seafec.patch(self, **patch)
        print_log(str(report), "current", logging.INFO)
        # In a plain dict, these are no part of the model or of its checkpoints.
        self._convs = {name: conv for name, conv in stock.items() if self.get_submodule(name) is not conv}
        for name, conv in self._convs.items():
            conv._register_load_state_dict_pre_hook(_refuse_layer_weights)
            parent = self.get_submodule(name.rpartition(".")[0])
            if isinstance(parent, ConvModule):
                parent.turn_on_efficient_conv_bn_eval(False)  # it would fold the norm into a conv that is gone
        # `norm_cfg` knows nothing of the norms in our layers. One process has nothing to synchronise.
        if get_world_size() > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in self.modules()):
            for name in self._convs:
                nn.SyncBatchNorm.convert_sync_batchnorm(self.get_submodule(name))

    def init_weights(self) -> None:
        """Initialise the stock model, pretrained parts included, and convert its convs afterwards."""
        if self.is_init:
            return
        with self._as_stock():
            super().init_weights()
        if self._keeps_weights:
            for name, conv in self._convs.items():
                self.get_submodule(name).load_state_dict(self._converted(conv))

    @contextmanager
    def _as_stock(self) -> Iterator[None]:
        layers = {name: self.get_submodule(name) for name in self._convs}
        try:
            for name, conv in self._convs.items():
                self.set_submodule(name, conv.to(next(layers[name].parameters())))
            yield
        finally:
            for name, layer in layers.items():
                self.set_submodule(name, layer)
                self._convs[name].cpu()

    @property
    def _keeps_weights(self) -> bool:
        return self.recipe.get("weights", "keep") == "keep"

    def _converted(self, conv: nn.Conv2d) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]):
            return build_layer(conv, **self.recipe).state_dict()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take a stock model's checkpoint as well as our own."""
        for name, module in named_convs(self):
            if isinstance(module, nn.Conv2d):
                _refuse_layer_weights(state, f"{prefix}{name}.")
        for name, conv in self._convs.items():
            place = f"{prefix}{name}."
            if place + "weight" not in state or self.get_submodule(name) is conv:
                continue
            stock = {key: state.pop(place + key) for key in ("weight", "bias") if place + key in state}
            if self._keeps_weights:
                conv.load_state_dict(stock)
                layer = self._converted(conv)
            else:
                print_log(f"{name} is not loaded: weights='reset' starts it afresh.", "current", logging.WARNING)
                layer = self.get_submodule(name).state_dict()
            state.update({place + key: value for key, value in layer.items()})
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


def _refuse_layer_weights(state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """MMEngine would only log these keys, and go on with a random conv."""
    if any(prefix + key in state for key in ("scarf.project.weight", "project.weight", "fuse.weight")):
        raise RuntimeError(
            f"The checkpoint has a SEAFEC, SCARF or MEFE layer at {prefix[:-1]}, where a plain conv is being loaded. "
            "Give it as load_from, with the `patch` that it was trained with."
        )
