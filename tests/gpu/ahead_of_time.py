"""Compile a layer's launches for a GPU that is not there. Run it without TRITON_INTERPRET."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from seafec.layers.fused import describe
from seafec.ops.gpu.layer import backward_plan, forward_plan
from seafec.ops.gpu.steps import Call


class AbsentGPU:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def binaries(capability, layer, shape, dtype=torch.bfloat16, precision="tf32", channels_last=False):
    """The binary of every launch of a training step, in order."""
    triton.runtime.driver.set_active(AbsentGPU(capability))
    x = torch.empty(shape, dtype=dtype)
    call = Call(describe(layer, x)[0], shape, channels_last, dtype, torch.float32, precision, x.device)
    plans = forward_plan(call), backward_plan(call, channels_last)
    return [step.compile() for plan in plans for step in plan.steps if step.grid]
