"""Importing this teaches Ultralytics `SEAFEC`, `SCARF`, `MEFE`, `C2f_SEAFEC` and `C3k2_SEAFEC`.

Opening a checkpoint imports it too, by way of the module that the checkpoint names for `SeafecConv`.
"""

import sys

from seafec.extras import needs
from seafec.integrations.ultralytics.versions import check_version

with needs("ultralytics"):
    check_version()

from seafec.integrations.ultralytics.config import write_config
from seafec.integrations.ultralytics.conv import SeafecConv
from seafec.integrations.ultralytics.hooks import install

__all__ = ["SeafecConv", "write_config"]

SeafecConv.__module__ = "_install_seafec_from_source"  # that file says why
# Saving must not depend on the file, which an editable install made before it existed does not see.
sys.modules.setdefault(SeafecConv.__module__, sys.modules[__name__])
install()
