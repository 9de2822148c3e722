"""Patched models against stock ones: other families in torch, after export, and under bfloat16 autocast."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from benchmarks.suite.hosts import classification_loss, patched
from benchmarks.suite.race import OURS, Race, Settings, inference, training_step
from benchmarks.suite.runtimes import exported_races

TIMM = ["mobilenetv3_large_100", "mobilenetv3_small_100", "tf_efficientnet_b0", "convnext_tiny", "regnety_002"]
TIMM += ["densenet121", "vgg11", "mobilevit_xxs"]


def family_races(settings: Settings) -> Iterator[Race]:
    """`seafec.patch(model)` with no arguments, on one image."""
    builders: dict[str, Callable[[], nn.Module]] = {name: partial(timm.create_model, name) for name in TIMM}
    if not settings.quick:
        import segmentation_models_pytorch as smp
        import transformers

        builders["Hugging Face ResNet-50"] = partial(transformers.ResNetModel, transformers.ResNetConfig())
        segformer = transformers.SegformerForSemanticSegmentation
        builders["Hugging Face SegFormer-B0"] = partial(segformer, transformers.SegformerConfig())
        for kind in smp.Unet, smp.FPN, smp.DeepLabV3Plus:
            for encoder in "resnet34", "mobilenet_v2":
                builders[f"{kind.__name__} on {encoder}"] = partial(kind, encoder, encoder_weights=None)
    x = torch.randn(1, 3, 32, 32) if settings.quick else torch.randn(1, 3, 224, 224)
    for name in list(builders)[: 1 if settings.quick else None]:
        stock = builders[name]().eval()
        contenders = {"stock": inference(stock, x), OURS: inference(patched(stock, "kept"), x)}
        yield Race(name, "x".join(map(str, x.shape)), "kept", "inference", contenders)


def runtime_races(settings: Settings) -> Iterator[Race]:
    """Both models exported at a fixed shape, in the same runtime."""
    hosts: dict[str, tuple[Callable[[], nn.Module], int, dict[str, Any]]] = {
        "MobileNetV3": (partial(timm.create_model, "mobilenetv3_large_100"), 224, {}),
        "ResNet-18": (torchvision.models.resnet18, 224, {}),
        "YOLO11n": (_yolo, 640, {"scales": (3, 7, 11)}),
    }
    for name, (build, side, options) in list(hosts.items())[: 1 if settings.quick else None]:
        stock, x = build().eval(), torch.rand(1, 3, 32, 32) if settings.quick else torch.rand(1, 3, side, side)
        yield from exported_races(name, "kept", stock, patched(stock, "kept", **options), x)


def autocast_races(settings: Settings) -> Iterator[Race]:
    """The stock model gains only where the processor has bfloat16 instructions."""
    stock, x = torchvision.models.resnet18().eval(), torch.randn(8, 3, *[32 if settings.quick else 224] * 2)
    models, case = {"stock": stock, OURS: patched(stock, "kept")}, "x".join(map(str, x.shape))
    forward = torch.autocast("cpu", torch.bfloat16)(lambda model, x: model(x))
    calls = {name: inference(partial(forward, model), x) for name, model in models.items()}
    yield Race("ResNet-18, bf16 autocast", case, "kept", "inference", calls)
    steps = {
        name: training_step(copy.deepcopy(model), lambda model: classification_loss(forward(model, x)))
        for name, model in models.items()
    }
    yield Race("ResNet-18, bf16 autocast", case, "kept", "training", steps)


def _yolo() -> nn.Module:
    from ultralytics import YOLO

    model: Any = YOLO("yolo11n.yaml").model
    model.model[-1].export, model.model[-1].format = True, "onnx"  # the head then returns its boxes alone
    return model
