"""Tells the user what was changed."""

import os
import sys
import zlib

_GIVEN = "TREMULA_NOTICES"


def notify(text: str) -> None:
    """Print ``text`` once. The environment remembers it, so that data workers stay quiet."""
    given = os.environ.get(_GIVEN, "").split()
    mark = f"{zlib.crc32(os.fsencode(text)):x}"
    if mark not in given:
        os.environ[_GIVEN] = " ".join([*given, mark])
        print(f"tremula: {text}", file=sys.stderr, flush=True)
