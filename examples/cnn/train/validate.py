"""Measure the validation accuracy of a checkpoint, or of each one in a folder."""

import import_helper  # noqa: F401
from classifier import arguments, errors, validation

if __name__ == "__main__":
    with errors.reported():
        validation.run(arguments.for_validation())
