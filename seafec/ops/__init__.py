"""The maths that has more than one implementation: the reference path, Numba on the CPU and Triton on the GPU."""
