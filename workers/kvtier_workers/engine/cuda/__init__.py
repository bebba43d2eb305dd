"""The forward pass on CUDA: fused kernels and captured graphs."""
