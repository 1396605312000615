"""Tracing, and every use of a private PyTorch API."""
