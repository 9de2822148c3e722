"""Draw what the layers of a model see in one photo."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from seafec.deploy.runtime import evaluating
from seafec.extras import needs
from seafec.layers.base import ConvLike
from seafec.layers.mefe import MEFE
from seafec.layers.scarf import SCARF
from seafec.patching.targets import named_convs


def draw_maps(
    model: nn.Module, photo: Tensor, layers: str | Sequence[str] = "*", path: str | os.PathLike[str] | None = None
) -> Any:
    """A Matplotlib figure with a row for each layer: the photo, SCARF's attention and MEFE's edges.

    Attention is how far the taps' weights lie from equal, as a share of that equal weight. Edges are shown by their
    magnitude. Both are means over the channels.

    Args:
        photo: one image, `(C, H, W)` or `(1, C, H, W)`, normalised as the model takes it.
        layers: the names of the layers, or `fnmatch` patterns.
        path: where to save the figure as well.
    """
    with needs("examples"):
        from matplotlib.figure import Figure

    if photo.shape[:-3] not in ((), (1,)) or photo.ndim < 3:
        raise ValueError(f"photo must be one image, (C, H, W) or (1, C, H, W), but is {tuple(photo.shape)}")
    photo = photo.detach().reshape(1, *photo.shape[-3:])
    ours = {name: layer for name, layer in named_convs(model) if isinstance(layer, ConvLike)}
    chosen: dict[Any, str] = {}
    for pattern in [layers] if isinstance(layers, str) else layers:
        if not (found := {layer: name for name, layer in ours.items() if fnmatchcase(name, pattern)}):
            raise ValueError(f"no layer matches {pattern!r}. The model has: {', '.join(ours) or 'none; patch it'}")
        chosen |= found

    maps: dict[str, dict[str, Tensor]] = {}
    with evaluating(model), ExitStack() as hooks:
        for layer in chosen:
            hook = layer.register_forward_pre_hook(lambda layer, x: maps.update({chosen[layer]: _maps(layer, x[0])}))
            hooks.enter_context(hook)
        model(photo.to(next(model.parameters())))
    if not maps:
        raise ValueError(f"the model calls none of these layers in evaluation: {', '.join(chosen.values())}")

    shown = (photo[0, :3] if photo.shape[1] >= 3 else photo[0, :1]).float().cpu().permute(1, 2, 0)
    shown = (shown - shown.min()) / (shown.max() - shown.min()).clamp(min=1e-12)
    figure = Figure((10, 2.9 * len(maps)), layout="constrained")
    for (name, pair), row in zip(maps.items(), figure.subplots(len(maps), 3, squeeze=False), strict=True):
        row[0].imshow(shown.numpy(), cmap="gray")
        for axis, title in zip(row, (name, "attention", "edges"), strict=True):
            axis.set_axis_off()
            axis.set_title(title if axis is row[0] or title in pair else f"no {title} in this layer")
            if title in pair:
                figure.colorbar(axis.imshow(pair[title].float().numpy(force=True), cmap="magma", vmin=0), ax=axis)
    if path is not None:
        figure.savefig(path)
    return figure


def _maps(layer: Any, x: Tensor) -> dict[str, Tensor]:
    scarf, mefe, maps = getattr(layer, "scarf", layer), getattr(layer, "mefe", layer), {}
    if isinstance(scarf, SCARF) and layer.kernel_size != (1, 1):  # one tap has nothing to weigh
        maps["attention"] = (scarf.geometry.taps * scarf.attention(x)[0] - 1).abs().mean(0)
    if isinstance(mefe, MEFE):
        maps["edges"] = mefe.edges(mefe.features(x))[0].abs().mean(0)
    return maps
