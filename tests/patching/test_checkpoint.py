import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import seafec
from tests.twins import randomized


def stock(width=6):
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Conv2d(6, width, 3, 2, bias=False))


def trained(targets="*", **arguments):
    model = stock()
    seafec.patch(model, targets=targets, **arguments)
    return randomized(model).eval()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "model.safetensors"


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"alpha": 0.3, "scales": [2, 9], "pooling": "grid"},
        {"layer": "scarf"},
        {"layer": "mefe", "weights": "reset"},
    ],
)
def test_round_trip(arguments, path):
    model, x = trained(**arguments).to(memory_format=torch.channels_last), torch.randn(2, 3, 12, 12)
    for norm in model[2].modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.eps = 0.1
    seafec.save(model, path)
    for target in (stock(), trained(**arguments), stock().to("meta")):
        torch.testing.assert_close(seafec.load(target, path).eval()(x), model(x))
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_wrapped_shared_and_stock_models(path):
    x, conv = torch.randn(1, 3, 9, 9), nn.Conv2d(3, 3, 3)
    shared = nn.Sequential(conv, conv)
    model = copy.deepcopy(shared)
    seafec.patch(model, targets="*")
    seafec.save(nn.DataParallel(randomized(model)), path)
    assert torch.equal(seafec.load(shared, path).eval()(x), model.eval()(x)) and shared[0] is shared[1]
    seafec.save(model := stock().eval(), path)
    assert torch.equal(seafec.load(stock(), path).eval()(x), model(x))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: trained("2", weights="reset"), "norm=False at 2, and the model has True"),
        (lambda: trained("2", scales=(2, 4, 6)), "scales="),
        (lambda: trained("2", layer="scarf"), "layer='seafec'"),
        (lambda: trained("0"), "another recipe"),
        (lambda: stock(8), "out_channels=6"),
        (lambda: stock()[:2], "no conv of that name"),
        (lambda: stock().append(nn.Linear(2, 2)), r"only the model has 3\.bias"),
        (lambda: nn.Sequential(nn.Conv2d(1, 6, 3), *stock()[1:]), r"0\.weight is \(6, 3, 3, 3\) in the file"),
    ],
)
def test_another_recipe_or_model_is_named_and_nothing_changes(target, message, path):
    seafec.save(trained("2"), path)
    model = target()
    modules, state = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        seafec.load(model, path)
    assert list(model.modules()) == modules
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_other_files_are_named(path):
    seafec.save(trained(), path)
    tensors, whole = {name: t.clone() for name, t in load_file(path).items()}, path.read_bytes()
    for write, message in [
        (lambda: path.write_bytes(whole[:-9]), "cut short"),
        (lambda: torch.save(tensors, path), r"not a file from seafec\.save"),
        (lambda: save_file(tensors, path), "no patch recipe"),
        (lambda: save_file(tensors, path, {"seafec": json.dumps({"format": 99})}), "upgrade seafec"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            seafec.load(stock(), path)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (lambda: trained(weights="reset"), trained, "those of a fresh layer"),
        (trained, lambda: trained(weights="reset"), "those of a kept layer"),
        (lambda: trained(scales=(3, 7, 11)), trained, "other scales or pooling"),
        (lambda: trained(pooling="grid"), trained, "other scales or pooling"),
        (stock, trained, "patch afterwards"),
        (stock, lambda: trained(layer="scarf"), "patch afterwards"),
    ],
)
def test_a_loose_load_of_another_structure_raises(source, target, message):
    with pytest.raises(RuntimeError, match=message):
        target().load_state_dict(source().state_dict(), strict=False)
