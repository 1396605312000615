"""The version of the SDK whose interface this package has."""

import tremula

__all__ = ["packageHash", "versionNumber", "versionString"]


def versionNumber() -> tuple[int, int, int]:
    return 3, 4, 0


def versionString() -> str:
    return f"{'.'.join(map(str, versionNumber()))} ({packageHash()})"


def packageHash() -> str:
    """What identifies this build: Tremula's own version."""
    return f"tremula-{tremula.__version__}"
