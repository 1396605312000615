"""Starts a host's agent, here or through a remote shell, and carries its messages."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, cast

from tremula.poprun import messages
from tremula.poprun.job import LOCALHOST, LaunchError
from tremula.runtime import network

# No prompt can be answered, and a host that falls silent must not hang the job.
SSH = (
    *("ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"),
    *("-o", "ServerAliveInterval=5", "-o", "ServerAliveCountMax=3"),
)
_AGENT = ("-P", "-m", "tremula.poprun.agent")
_NEEDED_TO_START = ("PYTHONPATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class Remote:
    shell: Sequence[str] = SSH
    """Takes a host and one line of shell, as ssh does."""
    python: str = sys.executable

    def command(self, host: str) -> list[str]:
        variables = [
            f"{name}={os.environ[name]}" for name in _NEEDED_TO_START if name in os.environ
        ]
        return [*self.shell, host, shlex.join(["env", *variables, self.python, *_AGENT])]


def is_local(host: str) -> bool:
    own_name = socket.gethostname()
    names = {LOCALHOST, network.LOOPBACK, own_name, own_name.partition(".")[0]}
    return host in names or host in network.interfaces().values()


class Host:
    """The supervisor's end of the link to one agent."""

    def __init__(self, name: str, remote: Remote) -> None:
        self.name = name
        self.ready: messages.Message | None = None
        self.errors = b""
        """The end of what the agent or the remote shell printed."""
        self._unread = b""
        passed = [os.dup(0)] if is_local(name) else []
        command = [sys.executable, *_AGENT, str(passed[0])] if passed else remote.command(name)
        try:
            # In a session of its own, so that only the supervisor hears Ctrl-C.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=passed,
                start_new_session=True,
            )
        except OSError as error:
            raise LaunchError(
                f"Cannot run {command[0]!r} to reach {name}: {error.strerror}. Install it, or "
                "choose another with --remote-shell."
            ) from error
        finally:
            for descriptor in passed:
                os.close(descriptor)
        self._input, self.output, self.error_output = (
            cast(IO[bytes], pipe).fileno()
            for pipe in (self._process.stdin, self._process.stdout, self._process.stderr)
        )
        os.set_blocking(self.error_output, False)

    def send(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # The end of its output tells that it has gone.
            messages.send(self._input, kind, **fields)

    def receive(self) -> list[tuple[bytes, messages.Message | None]] | None:
        """The lines that have arrived, parsed; None at the end."""
        data = os.read(self.output, 1 << 16)
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [messages.parse(line) for line in lines] if data else None

    def read_errors(self) -> bytes | None:
        """What has arrived on the agent's error output; None at the end."""
        try:
            data = os.read(self.error_output, 1 << 16)
        except BlockingIOError:
            return b""
        self.errors = (self.errors + data)[-(1 << 14) :]
        return data or None

    def kill(self) -> None:
        """For an agent that has started nothing, or does not answer."""
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self) -> int:
        try:
            return self._process.wait(5)
        except subprocess.TimeoutExpired:
            self.kill()
            return self._process.wait()
