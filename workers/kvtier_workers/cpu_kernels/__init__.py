"""Kernels in C for the CPU, which a worker compiles for its processor when it starts."""
