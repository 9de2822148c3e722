"""Whole networks."""

from seafec.models.msea_net import MSEANet

__all__ = ["MSEANet"]
