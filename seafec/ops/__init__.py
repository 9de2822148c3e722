"""The maths that has more than one implementation: plain torch, Numba on the CPU and Triton on the GPU."""
