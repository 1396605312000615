"""Measure a classifier's inference throughput and latency. Run with --help for the flags."""

import import_helper  # noqa: F401
from classifier import arguments, benchmark, errors

if __name__ == "__main__":
    with errors.reported():
        benchmark.run(arguments.for_benchmark())
