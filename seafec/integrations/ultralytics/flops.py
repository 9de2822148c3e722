"""The FLOPs that `info()` prints."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from ultralytics.utils.torch_utils import unwrap_model

from seafec.integrations.ultralytics.conv import our_layers


def get_flops(stock: Callable[..., float], model: Any, imgsz: int | Sequence[int] = 640) -> float:
    """Ultralytics' own counter, at the real size.

    It would scale up the count of a 32-pixel image, on which MEFE's pooled maps cost far more than their share.
    """
    if not our_layers(model):
        return stock(model, imgsz)
    try:
        return _count(unwrap_model(model), (imgsz, imgsz) if isinstance(imgsz, int) else imgsz)
    except (RuntimeError, AttributeError):  # a head that needs values, as YOLO-World's does, gets the estimate
        return stock(model, imgsz)


def _count(model: Any, size: Sequence[int]) -> float:
    import thop

    # On the meta device only shapes are computed, and the counter's hooks never touch the caller's model.
    shapes = deepcopy(model).float()
    for module in shapes.modules():
        nn.Module._apply(module, lambda tensor: tensor.to("meta"), recurse=False)  # the strides keep their values
    shapes.model[-1].shape = None  # so that the head makes its anchors again
    image = torch.empty(1, shapes.yaml.get("channels", 3), *size, device="meta")
    # Some releases of thop look a module up by its exact class.
    convs = {type(module) for module in shapes.modules() if isinstance(module, nn.Conv2d)}
    rules = dict.fromkeys(convs, thop.vision.basic_hooks.count_convNd)
    return 2 * thop.profile(shapes, inputs=[image], custom_ops=rules, verbose=False)[0] / 1e9
