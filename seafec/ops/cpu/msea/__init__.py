"""MSEA-Net's ops on the CPU. Maps are (N, H, W, C)."""

from seafec.ops.cpu.msea.depthwise_conv import depthwise, depthwise_backward
from seafec.ops.cpu.msea.instance_norm import norm_act, norm_act_backward
from seafec.ops.cpu.msea.msca import msca_fits, msca_forward
from seafec.ops.cpu.msea.pointwise_conv import pointwise, pointwise_backward

__all__ = [
    "depthwise", "depthwise_backward", "msca_fits", "msca_forward", "norm_act", "norm_act_backward", "pointwise",
    "pointwise_backward",
]  # fmt: skip
