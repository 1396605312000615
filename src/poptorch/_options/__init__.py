"""The parts of ``poptorch.Options``."""
