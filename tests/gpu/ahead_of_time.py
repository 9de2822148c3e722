"""Compile each kernel once for GPUs that are not there, and print their names and shared memory as JSON.

It is a script because the interpreter, once on, stays on for the process.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import seafec
from seafec.ops.describe import describe
from seafec.ops.gpu import layer, msca_steps, steps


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


def compile_kernels(capability, dtype, pooling):
    triton.runtime.driver.set_active(AbsentGPU(capability))
    x = torch.empty(2, 256, 14, 14, dtype=dtype)
    spec = describe(seafec.SEAFEC(256, 256, pooling=pooling), x)[0]
    call = steps.Call(spec, x.shape, False, dtype, torch.float32, "tf32", x.device)
    block = msca_steps.Call(x.shape, 256, False, (dtype,) * 25, ((1e-5, 0.01),) * 3, "tf32", x.device)
    plans = layer.forward_plan(call), layer.backward_plan(call, False), msca_steps.forward_plan(block)
    launches = {f"{step.function.module}.{step.function.__name__}": step for plan in plans for step in plan.steps}
    return {name: step.compile().metadata.shared for name, step in launches.items()}


if __name__ == "__main__":
    json.dump(compile_kernels(int(sys.argv[1]), getattr(torch, sys.argv[2]), sys.argv[3]), sys.stdout)
