"""Importing this teaches Ultralytics `SEAFEC`, `SCARF`, `MEFE`, `C2f_SEAFEC` and `C3k2_SEAFEC`.

Checkpoints name `SeafecConv` by this module's path, so opening one imports it too.
"""

from seafec.extras import needs
from seafec.integrations.ultralytics.versions import check_version

with needs("ultralytics"):
    check_version()

from seafec.integrations.ultralytics.config import write_config
from seafec.integrations.ultralytics.conv import SeafecConv
from seafec.integrations.ultralytics.hooks import install

__all__ = ["SeafecConv", "write_config"]

SeafecConv.__module__ = __name__
install()
