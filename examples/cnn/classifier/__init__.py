"""The code behind train.py, validate.py and run_benchmark.py."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
