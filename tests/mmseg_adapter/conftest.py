import pytest
from mmengine.registry import init_default_scope

from tests.mmseg_adapter import tiny


@pytest.fixture(autouse=True)
def scope():
    init_default_scope("mmseg")


@pytest.fixture(scope="session")
def field(tmp_path_factory):
    return tiny.write_field(tmp_path_factory.mktemp("field"))
