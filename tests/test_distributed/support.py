"""Starting jobs, and finding what they leave behind."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
POPRUN = (sys.executable, "-m", "tremula.poprun")
PATIENCE = 180
"""Seconds after which a test gives up. Instances that should be stopped sleep for longer."""

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


class Run:
    """A command whose processes all carry a mark in their environment."""

    def __init__(self, *command, env=None, **options):
        self.mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {}), "TREMULA_RUN_MARK": self.mark},
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.__exit__(None, None, None)

    def finish(self, text=None):
        out, err = self.process.communicate(text, timeout=PATIENCE)
        self.out = out.decode(errors="replace")
        # PyTorch warns of this on machines that have no name server.
        self.err = re.sub(r".*hostname of the client socket.*\n", "", err.decode())
        self.status = self.process.returncode
        return self

    def processes(self):
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in (entry / "environ").read_bytes():
                    found.append(int(entry.name))
        return found


def run(*command, text=None, **options):
    """Run a command to its end, and check that nothing outlives it."""
    with Run(*command, **options) as job:
        job.finish(text)
        assert not job.processes(), job.err
    return job


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
