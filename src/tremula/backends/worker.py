"""The program of a process that compiles routines. ``workers.py`` starts it, and talks to it."""

import os
import pickle
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

from tremula._torch import inductor
from tremula.backends.inductor import Compilation
from tremula.files import replacing

_PATIENCE = 30.0
"""Seconds to wait for more work, which then need not wait for Inductor to be imported."""


def serve(folder: Path, parent: int) -> None:
    """Each line of input names a file of compilations. Each one's outcome gets a file too."""
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()
    warnings.simplefilter("always")
    inductor.work_in(folder)
    tempfile.tempdir = str(folder)
    while select.select([sys.stdin], [], [], _PATIENCE)[0] and (line := sys.stdin.readline()):
        request = folder / line.strip()
        environment, compilations = pickle.loads(request.read_bytes())
        os.environ.update(environment)
        for number, compilation in enumerate(compilations):
            with replacing(request.with_suffix(f".{number}")) as file:
                pickle.dump(_attempt(compilation), file)
    shutil.rmtree(folder / "inductor", ignore_errors=True)


def _attempt(compilation: Compilation) -> tuple[str | None, list[str]]:
    """Why it failed, if it did, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            inductor.despite_a_damaged_header(compilation.build)
            failure = None
        except Exception as error:  # Whatever went wrong, the direct back end still works.
            failure = inductor.describe(error)
    return failure, [str(w.message) for w in caught if "Inductor has changed" in str(w.message)]


def _end_with(parent: int, folder: Path) -> None:
    """If the user's process is killed, stop the compilers too."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGTERM)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # Shutting PyTorch down would take a second of the user's processor.
