"""Continue a run from a checkpoint: train.py, with --checkpoint-input-path required."""

import import_helper  # noqa: F401
from classifier import arguments, errors, training

if __name__ == "__main__":
    with errors.reported():
        training.run(*arguments.for_training(must_resume=True))
