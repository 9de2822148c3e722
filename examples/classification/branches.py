"""Did the new branches learn anything? Take each out of the trained model, and see what changes."""

import copy

import torch

import seafec
from classification.classifier import Classifier, scores
from classification.photos import Photos
from classification.training import predict

# With these weights at zero, MEFE adds nothing, and SCARF weighs every tap and channel alike.
SWITCHES = {"mefe": (seafec.SEAFEC, ["mefe.fuse.weight"]), "attention": (seafec.SCARF, ["attend.weight", "eca.weight"])}


@torch.no_grad()
def branch_effects(classifier: Classifier, photos: Photos, indices: list[int], batch_size: int) -> dict[str, float]:
    """The accuracy with each branch removed, and the norm of the logits' change in percent of their own."""
    logits, labels = predict(classifier, photos, indices, batch_size)
    logits -= logits.mean(1, keepdim=True)  # a shift of all classes changes no prediction
    columns = {f"val_{name}": scores(logits, labels)[name] for name in ("accuracy", "loss")}
    for branch, (kind, names) in SWITCHES.items():
        network = copy.deepcopy(classifier.network)
        weights = [
            layer.get_parameter(name) for layer in network.modules() if isinstance(layer, kind) for name in names
        ]
        if not weights:
            continue
        for weight in weights:
            weight.zero_()
        changed, _ = predict(Classifier(network).to(classifier.mean.device), photos, indices, batch_size)
        changed -= changed.mean(1, keepdim=True)
        columns[f"val_accuracy_without_{branch}"] = scores(changed, labels)["accuracy"]
        columns[f"logit_change_without_{branch}"] = 100 * ((changed - logits).norm() / logits.norm()).item()
    return columns
