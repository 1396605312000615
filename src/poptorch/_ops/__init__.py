"""The parts of ``poptorch.ops``."""
