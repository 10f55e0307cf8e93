"""The fast paths for NVIDIA GPUs. Only `triton_kernels` imports Triton."""
