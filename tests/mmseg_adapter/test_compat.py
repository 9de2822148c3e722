import importlib.util
import sys

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.utils.dl_utils import mmcv_full_available

from seafec.integrations.mmseg import compat


@pytest.fixture(autouse=True)
def only_our_allow_list():
    """The list is the process's, and other libraries add to it or clear it."""
    before = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    compat._allow_training_logs()
    yield
    torch.serialization.add_safe_globals(before)


@pytest.mark.skipif(importlib.util.find_spec("mmcv._ext") is not None, reason="this mmcv has its compiled ops")
def test_a_compiled_op_raises_and_is_not_advertised():
    from mmcv.ops import sigmoid_focal_loss

    assert "mmcv._ext" not in sys.modules
    assert not mmcv_full_available()
    with pytest.raises(NotImplementedError, match="compiled op sigmoid_focal_loss_forward"):
        sigmoid_focal_loss(torch.zeros(2, 3), torch.zeros(2, dtype=torch.long))


def test_a_training_log_loads_without_unrestricted_pickle(tmp_path):
    torch.save({"log": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float32(2)}, tmp_path / "log.pth")
    loaded = torch.load(tmp_path / "log.pth", weights_only=True)
    assert loaded["log"].statistics("mean") == loaded["best"] == 2


def test_getattr_is_allowed_for_the_logs_statistics_alone(tmp_path):
    torch.save(HistoryBuffer.update, tmp_path / "method.pth")
    with pytest.raises(ValueError, match=r"'update'.*not allowed"):
        torch.load(tmp_path / "method.pth", weights_only=True)
