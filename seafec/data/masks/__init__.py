"""Read segmentation masks as people save them, and refuse those that would give wrong labels."""

from seafec.data.masks.labels import MaskError
from seafec.data.masks.legend import IGNORE, Legend
from seafec.data.masks.pairs import Pair, listed_pairs, pair_files
from seafec.data.masks.survey import MaskSet, read_masks

__all__ = ["IGNORE", "Legend", "MaskError", "MaskSet", "Pair", "listed_pairs", "pair_files", "read_masks"]
