"""Writes what a release promises: ``python -m tests.test_promises.record FOLDER``.

Run it in a checkout of that release, with this package copied in. Never rewrite an old folder.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.test_promises import runs, surface


def record(folder):
    os.environ["TREMULA_BACKEND"] = "direct"
    folder.mkdir()
    (folder / "names.txt").write_text("".join(f"{line}\n" for line in sorted(surface.names())))
    flags = [f"{name}: {' '.join(sorted(surface.flags(name)))}\n" for name in surface.COMMANDS]
    (folder / "flags.txt").write_text("".join(flags))
    with contextlib.chdir(folder):
        ends = {name: run(folder, resume=False) for name, run in runs.RUNS.items()}
    torch.save(ends, folder / "ends.pt")
    with tempfile.TemporaryDirectory() as report:
        (folder / "trace.json").write_text(json.dumps(runs.trace(report)) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
