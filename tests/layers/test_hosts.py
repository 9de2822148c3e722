"""What host frameworks do to the modules of a model."""

import copy
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import FrozenBatchNorm2d

import seafec
from seafec import MEFE, SCARF, SEAFEC
from tests.parity import error
from tests.twins import literal_twin, randomized


@pytest.fixture
def layer():
    return randomized(SEAFEC(6, 6)).eval()


@pytest.fixture
def x():
    return torch.randn(2, 6, 11, 9)


def test_weight_says_why_it_is_missing(layer):
    assert not hasattr(layer, "weight")
    with pytest.raises(AttributeError, match="depends on the input"):
        _ = layer.weight


@pytest.mark.parametrize("kind", [SCARF, MEFE, SEAFEC])
def test_rewritten_strides_raise(kind, x):
    layer = kind(6, 6, stride=2)
    with pytest.raises(AttributeError):
        layer.stride = (1, 1)
    for conv in layer.modules():  # as segmentation_models_pytorch dilates an encoder
        if isinstance(conv, nn.Conv2d):
            conv.stride, conv.dilation, conv.padding = (1, 1), (2, 2), (conv.kernel_size[0] // 2 * 2,) * 2
    with pytest.raises(RuntimeError, match="patch it afterwards"):
        layer(x)


def test_pruning_takes_effect(layer, x):
    prune.l1_unstructured(layer.scarf.project, "weight", 0.5)
    layer.scarf.project.weight_orig.data.mul_(2)  # only the pruning hook passes this on to `weight`
    y, clone = layer(x), pickle.loads(pickle.dumps(layer.requires_grad_(False)))
    prune.remove(layer.scarf.project, "weight")
    assert error(y, layer(x).double()) < 1e-5 and error(clone(x), y.double()) < 1e-5


def test_swapped_children_take_effect(layer, x):
    twin, frozen = literal_twin(layer), FrozenBatchNorm2d(54)
    frozen.load_state_dict(layer.scarf.norm.state_dict())
    layer.scarf.norm, layer.scarf.act, twin.scarf.act = frozen, nn.SiLU(), nn.SiLU()
    assert error(layer(x), twin(x).double()) < 1e-5
    with pytest.raises(seafec.BackendError, match="not the module that it was built with"), seafec.backend("numba"):
        layer(x)


def test_a_resized_weight_is_not_read_out_of_bounds(layer, x):
    layer.mefe.fuse.weight = nn.Parameter(torch.ones(1, 1, 1, 1))
    with pytest.raises(RuntimeError, match="another size"):
        layer(x)


def test_flop_counter_sees_the_literal_layers_work(layer, x):
    counts = []
    for module in (layer, literal_twin(layer)):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            module(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("momentum", [None, 0.03])
def test_norm_settings_and_modes_are_each_norms_own(layer, x, momentum):
    for index, norm in enumerate(m for m in layer.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.eps, norm.momentum, norm.training = 0.01 * (index + 1), momentum, index % 3 != 1
    plain = pickle.loads(pickle.dumps(layer))
    for _ in range(2):
        y = layer(x)
        with seafec.backend("reference"):
            expected = plain(x)
        y.sum().backward(), expected.sum().backward()
    assert error(y, expected.double()) < 1e-5
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())
    torch.testing.assert_close(
        [p.grad for p in layer.parameters()], [p.grad for p in plain.parameters()], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_switching_to_eval_before_the_backward_pass(layer, x, backend):
    twin = copy.deepcopy(layer.train())
    with seafec.backend(backend):
        losses = [module(x).square().sum() for module in (layer, twin)]
        twin.eval()
        grads = [torch.autograd.grad(loss, list(m.parameters())) for loss, m in zip(losses, (layer, twin), strict=True)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_pickle_names_only_the_public_class(layer):
    layer.f, layer.mefe.fuse.weight.requires_grad = -1, False
    data = pickle.dumps(layer, protocol=2)
    assert {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL" and "seafec" in name} == {
        "seafec.layers.seafec SEAFEC"
    }
    clone = pickle.loads(data)
    assert clone.f == -1 and not clone.mefe.fuse.weight.requires_grad and repr(clone) == repr(layer)


def test_import_is_light_and_changes_no_global_state():
    program = """
import os, sys, torch
state = lambda: (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist())
before = state()
import seafec
assert state() == before
print(sorted({"numba", "triton", "ultralytics", "mmseg", "onnx", "torch._dynamo"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
