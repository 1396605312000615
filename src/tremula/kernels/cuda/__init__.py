"""Kernels for CUDA GPUs. The ``triton_`` modules import Triton, so they load on first use."""
