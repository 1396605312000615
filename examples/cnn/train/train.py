"""Train an image classifier. Run with --help for the flags."""

import import_helper  # noqa: F401
from classifier import arguments, errors, training

if __name__ == "__main__":
    with errors.reported():
        training.run(*arguments.for_training())
