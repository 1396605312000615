"""Problems that the user can put right, reported without a traceback."""

import contextlib
import sys
from collections.abc import Iterator

import poptorch


class UsageError(Exception):
    """The message names the cause and the fix."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except (UsageError, poptorch.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
