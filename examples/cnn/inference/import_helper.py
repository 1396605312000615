"""Importing this makes the application's ``classifier`` package importable."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
