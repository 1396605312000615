"""Loading batches of the size that one call of a model takes."""

from poptorch._data.accessor import AsynchronousDataAccessor
from poptorch._data.loader import DataLoader

__all__ = ["AsynchronousDataAccessor", "DataLoader"]
