"""The parts of segment.py."""

import warnings

import seafec.integrations.mmseg  # noqa: F401  (mmseg cannot be imported before it)

# mmseg's heads say these about their own code, whatever the config.
warnings.filterwarnings("ignore", "``build_loss`` would be deprecated|For binary segmentation, we suggest")
