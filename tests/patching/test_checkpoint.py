import copy
import json
import os
import resource
import stat
from contextlib import contextmanager

import pytest
import torch
import torchvision
from safetensors import safe_open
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


@contextmanager
def unchanged(model):
    def outline():
        return [(module, getattr(module, "eps", None), [*map(id, module.parameters())]) for module in model.modules()]

    before, state = outline(), copy.deepcopy(model.state_dict())
    yield model
    assert outline() == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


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
    with unchanged(target()) as model, pytest.raises(ValueError, match=message):
        seafec.load(model, path)


@pytest.mark.parametrize("target", [stock, trained])
@pytest.mark.parametrize(
    "edit",
    [
        lambda entry: entry.pop("norms"),
        lambda entry: entry["norms"].update(missing={"eps": 1, "momentum": 1}),
        lambda entry: entry["arguments"].update(unknown=1),
        lambda entry: entry.update(layer="unknown"),
        lambda entry: entry.update(arguments=None),
    ],
)
def test_an_edited_recipe_changes_nothing(edit, target, path):
    source = trained()
    source[0].mefe.norm.eps = 0.5
    seafec.save(source, path)
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["seafec"])
    edit(header["layers"]["2"])
    save_file(load_file(path), edited := path.with_name("edited"), {"seafec": json.dumps(header)})
    with unchanged(target()) as model, pytest.raises(ValueError, match="edited does not fit"):
        seafec.load(model, edited)


@pytest.mark.parametrize("target", [stock, lambda: trained("2"), lambda: stock().to("meta")])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_after_weights_were_written_changes_nothing(target, error, path):
    def fail(*_):
        raise error

    seafec.save(trained("2"), path)
    model = target()
    model.register_load_state_dict_post_hook(fail)
    with unchanged(model), pytest.raises(error):
        seafec.load(model, path)


def test_a_model_that_cannot_be_written_to_is_unchanged(path):
    seafec.save(trained("2"), path)
    with torch.inference_mode():
        model = stock()
    with unchanged(model), pytest.raises(RuntimeError, match="inference tensor"):
        seafec.load(model, path)


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_a_new_file_obeys_the_umask_and_an_old_one_keeps_its_mode(umask, path):
    before = os.umask(umask)
    try:
        seafec.save(stock(), path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o666 & ~umask
        path.chmod(0o604)
        seafec.save(stock(), path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(before)


def test_save_writes_through_a_link(path, tmp_path):
    (link := tmp_path / "latest").symlink_to(path.relative_to(tmp_path))
    for model in trained(), trained():  # the first time, the link leads nowhere yet
        seafec.save(model, link)
        assert link.is_symlink()
        torch.testing.assert_close(load_file(path), model.state_dict())


def test_save_writes_into_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        seafec.save(stock(), pipe)
        assert pipe.is_fifo() and b"seafec" in reader.read()


def test_a_full_disk_leaves_the_old_file(path):
    seafec.save(stock(), path)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            seafec.save(trained(), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [old]


def test_other_files_are_named(path):
    seafec.save(trained(), path)
    tensors, whole = {name: t.clone() for name, t in load_file(path).items()}, path.read_bytes()
    for write, message in [
        (lambda: path.write_bytes(whole[:-9]), "cut short"),
        (lambda: torch.save(tensors, path), r"not a file from seafec\.save"),
        (lambda: save_file(tensors, path), "no patch recipe"),
        (lambda: save_file(tensors, path, {"seafec": json.dumps({"format": 99})}), "upgrade seafec"),
        (lambda: save_file(tensors, path, {"seafec": "{"}), r"not a file from seafec\.save"),
        (lambda: save_file(tensors, path, {"seafec": "[]"}), r"not a file from seafec\.save"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            seafec.load(stock(), path)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (lambda: trained(weights="reset"), trained, "those of a reset layer"),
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


def test_a_host_that_checks_the_version_of_its_state_dict(tmp_path):
    model = torchvision.models.mnasnet0_5()
    seafec.patch(model)
    seafec.save(model, tmp_path / "m.safetensors")
    restored = seafec.load(torchvision.models.mnasnet0_5(), tmp_path / "m.safetensors")
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), atol=0, rtol=0)
