"""Kernels that do less work than PyTorch's operators, and the rows that say where they apply."""
