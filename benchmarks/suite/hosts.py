"""Whole models as users call them, against the stock model and the literal layers."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import seafec
from benchmarks.suite.race import OURS, Race, Settings, inference, training_step
from benchmarks.suite.runtimes import exported, exported_races
from tests import literal
from tests.twins import literal_model, randomized

WEIGHTS = {"kept": "keep", "reset": "reset"}


def patched(stock: Any, weights: str, **options: Any) -> Any:
    ours = copy.deepcopy(stock)
    seafec.patch(ours, weights=WEIGHTS[weights], **options)
    for layer in ours.modules():
        if isinstance(layer, seafec.SEAFEC):
            randomized(layer)
    return ours


def resnet_races(settings: Settings) -> Iterator[Race]:
    stock, random = torchvision.models.resnet18(), settings.random("resnet")
    drawn = random.randint(2, 6), 3, random.randint(96, 320), random.randint(96, 320)
    shapes = [(1, 3, 224, 224), (8, 3, 224, 224), drawn]
    for weights in WEIGHTS:
        ours = patched(stock, weights)
        for shape in [(8, 3, 32, 32)] if settings.quick else shapes:
            models = {"stock": stock, OURS: ours} | ({"eager": literal_model(ours)} if shape != drawn else {})
            yield from _races("ResNet-18", weights, models, torch.randn(shape), classification_loss)
        if not settings.quick:
            last: dict[str, Any] = {"memory_format": torch.channels_last}
            models = {name: copy.deepcopy(model).to(**last) for name, model in {"stock": stock, OURS: ours}.items()}
            yield from _races("ResNet-18", weights, models, torch.randn(shapes[1]).to(**last), classification_loss)


def recipe_races(settings: Settings) -> Iterator[Race]:
    """The README's recipe, from the size that it was trained at up."""
    stock, random = torchvision.models.resnet18(), settings.random("recipe")
    ours = patched(stock, "reset", targets="deep-strides", scales=(1, 2, 4))
    models = {"stock": stock, OURS: ours}
    drawn = random.randint(2, 6), 3, random.randint(96, 320), random.randint(96, 320)
    for shape in [(8, 3, 32, 32)] if settings.quick else [(32, 3, 64, 64), (1, 3, 224, 224), (8, 3, 224, 224), drawn]:
        yield from _races("ResNet-18, deep strides", "reset", models, torch.randn(shape), classification_loss)
    if not settings.quick:
        yield from exported_races("ResNet-18, deep strides", "reset", stock, ours, torch.rand(1, 3, 224, 224))


def deeplab_races(settings: Settings) -> Iterator[Race]:
    stock = torchvision.models.segmentation.deeplabv3_resnet50(num_classes=3, weights_backbone=None)
    x = torch.randn(2, 3, 16, 16) if settings.quick else torch.randn(2, 3, 192, 192)
    models = {"stock": stock, OURS: patched(stock, "kept", scales=(3, 5, 9))}
    yield from _races("DeepLabV3", "kept", models, x, lambda output: classification_loss(output["out"]))


def msea_races(settings: Settings) -> Iterator[Race]:
    ours, eager, random = seafec.MSEANet(2), literal.MSEANet(2), settings.random("msea")
    eager.load_state_dict(ours.state_dict())
    drawn = 2, 3, 32 * random.randint(3, 9), 32 * random.randint(3, 9)
    for shape in [(2, 3, 64, 32)] if settings.quick else [(1, 3, 256, 256), (4, 3, 256, 256), drawn]:
        x = torch.randn(shape)
        for race in _races("MSEA-Net", "reset", {OURS: ours, "eager": eager}, x, classification_loss):
            if race.mode == "inference" and not settings.quick:
                race.contenders |= exported(eager, x)
            yield race
    if not settings.quick:
        import segmentation_models_pytorch as smp

        unet = smp.Unet("tu-resnet18", encoder_weights=None, classes=2)
        models = {"stock": unet, OURS: seafec.MSEANet(2, encoder="resnet18")}
        for shape in (1, 3, 256, 256), drawn:
            x = torch.randn(shape).contiguous(memory_format=torch.channels_last)  # the faster layout for the U-Net
            yield from _races("MSEA-Net on ResNet-18, against a U-Net", "reset", models, x, classification_loss)


def yolo_races(settings: Settings) -> Iterator[Race]:
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg

    side, batch, threads = *((64, 2) if settings.quick else (640, 4)), torch.get_num_threads()
    photo = torch.randint(256, (side, side, 3), dtype=torch.uint8).numpy()
    boxes = {"cls": torch.zeros(batch, 1), "bboxes": torch.full((batch, 4), 0.4), "batch_idx": torch.arange(batch)}
    labelled = {"img": torch.rand(batch, 3, side, side), **boxes}
    for weights in ["kept"] if settings.quick else WEIGHTS:
        stock = YOLO("yolo11n.yaml")
        models = {"stock": stock, OURS: patched(stock, weights, scales=(3, 7, 11))}
        nets: dict[str, Any] = {name: copy.deepcopy(model.model) for name, model in models.items()}
        predict = {name: partial(model.predict, photo, imgsz=side, verbose=False) for name, model in models.items()}
        for run in predict.values():
            run()
        torch.set_num_threads(threads)  # a first prediction sets its own
        yield Race("YOLO11n", f"1x3x{side}x{side}", weights, "inference", dict(predict))
        for net in nets.values():
            net.args = get_cfg()
        steps = {name: training_step(net, lambda net: net(labelled)[0].sum()) for name, net in nets.items()}
        yield Race("YOLO11n", f"{batch}x3x{side}x{side}", weights, "training", steps)


def _races(
    group: str, weights: str, models: dict[str, nn.Module], x: Tensor, loss: Callable[[Any], Tensor]
) -> Iterator[Race]:
    case = "x".join(map(str, x.shape)) + ("" if x.is_contiguous() else ", channels-last")
    yield Race(group, case, weights, "inference", {name: inference(model.eval(), x) for name, model in models.items()})
    if len(x) > 1:
        steps = {
            name: training_step(copy.deepcopy(model), lambda model: loss(model(x))) for name, model in models.items()
        }
        yield Race(group, case, weights, "training", steps)


def classification_loss(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, torch.zeros_like(logits[:, 0], dtype=torch.long))
