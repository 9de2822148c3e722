"""What every kernel stands on: SIMD types, compiling, threads, workspaces, layouts and the matrix product."""
