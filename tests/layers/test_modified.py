"""A layer that a researcher has changed computes what they wrote, and says which backend it takes."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
import torch.ao.quantization as quantization
from torch import nn
from torch.ao.quantization import quantize_fx
from torch.ao.quantization.fx.custom_config import PrepareCustomConfig

import seafec
from seafec import EEBA, MEFE, MSCA, SCARF, SEAFEC, MSEANet
from tests.parity import error
from tests.twins import randomized

METHODS = [(SEAFEC, "reference"), (MSCA, "reference"), (MEFE, "reference"), (MEFE, "features"), (MEFE, "edges")]
METHODS += [(SCARF, name) for name in ("reference", "attention", "features", "gate")]


@pytest.fixture
def x():
    return torch.randn(2, 8, 12, 11, requires_grad=True)


@pytest.mark.parametrize("how", ["subclass", "mixin", "instance"])
@pytest.mark.parametrize(("kind", "name"), METHODS)
def test_an_overridden_method_is_what_runs(kind, name, how, x):
    calls = []

    def changed(self, value):
        calls.append(name)
        return getattr(kind, name)(self, value).sin()

    bases = {"subclass": (kind,), "mixin": (type("Mixin", (), {name: changed}), kind), "instance": (kind,)}[how]
    layer = randomized(type("Mine", bases, {name: changed} if how == "subclass" else {})(8, 8))
    if how == "instance":
        setattr(layer, name, changed.__get__(layer))
    y = layer(x)
    y.sum().backward()
    assert calls == [name] and error(y, layer.reference(x).double()) < 1e-5
    assert seafec.explain(layer, x)[0].reason == f"its {name} is overridden"


class Flat(SCARF):
    def attention(self, x):
        return torch.ones_like(super().attention(x)) / 9


class Preset(SEAFEC):
    def __init__(self, channels):
        super().__init__(channels, channels, scales=(1, 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("torchscript")
def test_a_subclass_inside_a_layer_is_trained_traced_and_pickled_as_written(x):
    layer = SEAFEC(8, 8)
    layer.scarf = Flat(8, 8)
    layer(x).sum().backward()
    assert layer.scarf.attend.weight.grad is None
    expected = layer.eval()(x).double()
    for twin in torch.jit.trace(layer, x, check_trace=False), pickle.loads(pickle.dumps(layer)):
        assert error(twin(x), expected) < 1e-5


def test_a_subclass_that_leaves_the_equation_alone_stays_fused(x):
    layer = Preset(8).eval()
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert [route.backend for route in seafec.explain(twin, x)] == ["numba"] and torch.equal(twin(x), layer(x))


def test_a_pickle_remembers_what_was_modified(x):
    net = MSEANet(2, 8)
    assert str(seafec.explain(pickle.loads(pickle.dumps(net)), x)) == "model (MSEANet): numba"
    net.encoder[0].se[2] = nn.GELU()
    routes = {route.name: route.backend for route in seafec.explain(pickle.loads(pickle.dumps(net)), x)}
    assert (routes[""], routes["encoder.0.spa"], routes["encoder.1"]) == ("reference", "numba", "numba")


def test_explain_names_the_cause_and_changes_nothing(x):
    model = nn.Sequential(SEAFEC(8, 8), nn.BatchNorm2d(8), SEAFEC(8, 8), SCARF(8, 8, 9))
    model[2].mefe.fuse.register_forward_hook(lambda *_: None)
    before = copy.deepcopy(model.state_dict())
    assert str(seafec.explain(model, x)).splitlines() == [
        "0 (SEAFEC): numba",
        "2 (SEAFEC): reference, since a Conv2d inside it has a hook",
        "2.scarf (SCARF): numba",
        "3 (SCARF): reference, since the kernels are unrolled over the taps, up to 7x7",
    ]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and str(seafec.explain(nn.ReLU(), x)) == "None of seafec's layers ran."


@pytest.mark.parametrize("kind", [SEAFEC, SCARF, MEFE, MSCA, EEBA, MSEANet])
def test_the_source_can_be_read(kind):
    assert inspect.getsource(kind).startswith(f"class {kind.__name__}(")


def test_blocks_that_overlap_on_two_threads_end_in_auto(x):
    entered, leave, layer = threading.Event(), threading.Event(), MEFE(8, 8)

    def other():
        with seafec.backend("reference"):
            entered.set()
            leave.wait(30)

    thread = threading.Thread(target=other)
    with seafec.backend("reference"):
        thread.start()
        entered.wait(30)
    during = seafec.explain(layer, x)[0].backend
    leave.set()
    thread.join()
    assert (during, seafec.explain(layer, x)[0].backend) == ("reference", "numba")


def test_gradients_take_the_strides_of_channels_last_weights(x):
    layer = SEAFEC(8, 8).to(memory_format=torch.channels_last)
    layer(x).sum().backward()
    assert all(parameter.grad.stride() == parameter.stride() for parameter in layer.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [SEAFEC, SCARF, MEFE, MSCA])
def test_torch_ao_is_refused_by_name_and_works_around_the_layer(kind, x):
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(8, 8, 1), quantization.DeQuantStub(), kind(8, 8)).eval()
    model.qconfig, mapping = quantization.get_default_qconfig(), quantization.get_default_qconfig_mapping()
    x, refusal = x.detach(), f"cannot quantise {kind.__name__}"
    with pytest.raises(NotImplementedError, match=refusal):
        quantization.prepare(model)(x)
    with pytest.raises(NotImplementedError, match=refusal):
        quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (x,))
    with pytest.raises(NotImplementedError, match=refusal):
        model[3](torch.quantize_per_tensor(x, 0.1, 0, torch.qint8))

    config = PrepareCustomConfig().set_non_traceable_module_classes([kind])
    graph = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (x,), config)
    model[3].qconfig = None
    for prepared, convert in (graph, quantize_fx.convert_fx), (quantization.prepare(model), quantization.convert):
        prepared(x)
        assert error(convert(prepared)(x), model(x).double()) < 0.1
