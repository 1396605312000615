"""Images, from files to batches."""

from classifier.data.batches import (
    PADDING,
    Batch,
    loader,
    training_batches,
    validation_batches,
)

__all__ = [
    "PADDING",
    "Batch",
    "loader",
    "training_batches",
    "validation_batches",
]
