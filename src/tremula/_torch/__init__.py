"""Tracing, and every use of a private PyTorch API."""

from tremula._torch.versions import warn_if_untested

warn_if_untested()  # Before any private name is looked up.
