"""The added parameters, and the drawing of a layer's maps."""

import re
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn

import seafec
from tests.twins import randomized


def host():
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 6, 1), nn.Conv2d(6, 2, 3, padding=1))


@pytest.mark.parametrize("weights", ["keep", "reset"])
@pytest.mark.parametrize("layer", ["seafec", "scarf"])
def test_a_frozen_model_trains_exactly_what_patching_added(layer, weights):
    model = host().requires_grad_(False)
    report = seafec.patch(model, layer, "0", weights)
    added = seafec.added_parameters(model)
    discarded = 0 if weights == "keep" else report.replacements[0].parameters_before
    assert sum(p.numel() for p in added.values()) == report.parameters_after - report.parameters_before + discarded
    assert list(added) == [name for name, p in model.named_parameters() if p.requires_grad]
    model(torch.randn(2, 3, 12, 12)).sum().backward()
    assert all(p.grad is not None for p in added.values())


def test_a_stock_model_has_nothing_added():
    assert seafec.added_parameters(host()) == {}


def test_the_lightning_recipe_resumes_where_it_stopped(tmp_path):
    page = (Path(__file__).parents[2] / "docs/patching.md").read_text()
    scope = {"__name__": "docs"}
    exec(re.search(r"```py\n(import lightning.*?)```", page, re.DOTALL)[1], scope)
    batches = torch.utils.data.DataLoader([(torch.randn(3, 32, 32), index % 2) for index in range(8)], 4)

    def fit(epochs, seed, **options):
        torch.manual_seed(seed)
        module = scope["Leaves"]("test_efficientnet", 2, pretrained=False)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(module, batches, **options)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict()

    whole, first = fit(2, 0), fit(1, 0)
    torch.testing.assert_close(scope["Leaves"].load_from_checkpoint(tmp_path / "1.ckpt").state_dict(), first)
    torch.testing.assert_close(fit(2, 1, ckpt_path=tmp_path / "1.ckpt"), whole)
    assert any(name.endswith("fuse.weight") and not torch.equal(whole[name], first[name]) for name in whole)


def test_maps_are_the_layers_own_and_the_model_is_left_alone(tmp_path):
    model, photo = host(), torch.randn(3, 20, 30)
    seafec.patch(model, targets=["0", "2"])
    figure = seafec.draw_maps(randomized(model), photo, path=tmp_path / "maps.png")
    assert model.training and not model[0]._forward_pre_hooks and (tmp_path / "maps.png").stat().st_size
    panels = figure.axes[:6]
    titles = ["0", "attention", "edges", "2", "no attention in this layer", "edges"]
    assert [axis.get_title() for axis in panels] == titles
    attention, edges = (torch.tensor(axis.images[0].get_array()) for axis in panels[1:3])
    model.eval()
    torch.testing.assert_close(attention, (9 * model[0].scarf.attention(photo[None]) - 1).abs().mean((0, 1)))
    torch.testing.assert_close(edges, model[0].mefe.edges(model[0].mefe.features(photo[None])).abs().mean((0, 1)))
    assert seafec.draw_maps(model, photo[None], "2").axes[0].get_title() == "2"


@pytest.mark.parametrize(
    ("shape", "layers", "message"), [((2, 3, 8, 8), "*", "one image"), ((3, 8, 8), ["0", "3"], "matches '3'.*has: 0")]
)
def test_maps_refuse(shape, layers, message):
    model = host()
    seafec.patch(model, targets="0")
    with pytest.raises(ValueError, match=message):
        seafec.draw_maps(model, torch.randn(shape), layers)
