"""Stands in for Horovod under ``tremula run``. It has only ``horovod.torch``."""
