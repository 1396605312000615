"""Tremula: the engine under ``poptorch``, ``popart``, ``popdist`` and ``poprun``.

Programs use those packages. Of this one, only the names that the manual documents are
public; the rest changes between releases. Importing it does not import PyTorch.
"""

__version__ = "0.1.0"
