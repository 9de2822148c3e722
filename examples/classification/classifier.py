"""A timm network, its loss and its scores, in the form that MMEngine runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from torch import Tensor, nn
from torchmetrics.functional import classification as metrics

from seafec.deploy import ClassifierInfo, ExportError, export_onnx


class Classifier(BaseModel):
    """Takes uint8 photos. In training it flips and turns them, from a random stream that no model draws on."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, seed: int = 0) -> None:
        super().__init__()
        self.network = network
        self.generator = torch.Generator().manual_seed(seed)
        config = timm.data.resolve_model_data_config(network)
        self.register_buffer("mean", 255 * torch.tensor(config["mean"])[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(config["std"])[:, None, None], persistent=False)

    def init_weights(self) -> None:
        """The network arrives with its weights."""

    def normalize(self, photos: Tensor) -> Tensor:
        """Channels last, in which convolutions train faster."""
        return (photos.to(self.mean.device, memory_format=torch.channels_last) - self.mean) / self.std

    def export(self, classes: Sequence[str], size: int, path: Path) -> None:
        """Write the network for `seafec classify`."""
        info = ClassifierInfo(classes, self.mean.flatten().tolist(), self.std.flatten().tolist(), size)
        example = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
        try:
            export_onnx(self.network, example, path, info=info)
        except ExportError as error:  # the run's scores still count
            print(error)

    def augment(self, photos: Tensor) -> Tensor:
        """One of the square's eight symmetries for each photo, since a leaf has no up."""
        coins = (torch.rand(3, len(photos), 1, 1, 1, generator=self.generator) < 0.5).to(photos.device)
        photos = torch.where(coins[0], photos.flip(-1), photos)
        photos = torch.where(coins[1], photos.flip(-2), photos)
        return torch.where(coins[2], photos.mT, photos)

    def forward(self, photos: Tensor, labels: Tensor | None = None, mode: str = "tensor") -> Any:  # type: ignore[override]
        logits = self.network(self.normalize(self.augment(photos) if mode == "loss" else photos))
        if labels is None:
            return logits
        if mode == "loss":
            return {"loss": F.cross_entropy(logits, labels)}
        return [{"logits": row, "label": label} for row, label in zip(logits.cpu(), labels.tolist(), strict=True)]


def scores(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """The paper's metrics in percent. All but accuracy are means over the classes."""
    arguments = logits.argmax(1), labels, logits.shape[1]
    return {
        "accuracy": 100 * metrics.multiclass_accuracy(*arguments, average="micro").item(),
        "precision": 100 * metrics.multiclass_precision(*arguments).item(),
        "recall": 100 * metrics.multiclass_recall(*arguments).item(),
        "specificity": 100 * metrics.multiclass_specificity(*arguments).item(),
        "f1": 100 * metrics.multiclass_f1_score(*arguments).item(),
        "loss": F.cross_entropy(logits, labels).item(),
    }


class Scores(BaseMetric):
    """MMEngine gathers the processes' predictions here, and drops the repeats that evened out their shares."""

    default_prefix = ""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results += [(sample["logits"].tolist(), sample["label"]) for sample in data_samples]

    def compute_metrics(self, results: list) -> dict[str, float]:
        logits, labels = zip(*results, strict=True)
        return scores(torch.tensor(logits), torch.tensor(labels))
