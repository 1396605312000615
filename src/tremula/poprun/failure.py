"""Tells the instance that caused a failure from those that only lost contact with it."""

import re
import signal
from collections.abc import Callable, Mapping

_TRACEBACK = "Traceback (most recent call last):"
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo/transport.*(Broken pipe|[Cc]onnection|Socket)"
    r"|ncclRemoteError|remote process exited|DistNetworkError|Another process has (failed|ended)"
)
_PLAIN_LINES = 15


def last_error(tail: bytes) -> list[str]:
    """The last traceback in some error output, or else its last lines as a terminal shows them."""
    lines = [
        line.rstrip("\r").rpartition("\r")[2]
        for line in tail.decode(errors="replace").rstrip().split("\n")
    ]
    starts = [index for index, line in enumerate(lines) if _TRACEBACK in line]
    return [line for line in (lines[starts[-1] :] if starts else lines[-_PLAIN_LINES:]) if line]


def lost_peer(tail: bytes) -> bool:
    return bool(_LOST_PEER.search("\n".join(last_error(tail))))


def find_cause(statuses: Mapping[int, int], tail: Callable[[int], bytes]) -> int | None:
    """The instance to blame, or None if it may not have shown itself yet.

    An instance closes its sockets before it ends, so its peers often end first.
    ``statuses`` holds the instances that have ended, in the order of their ends.
    """
    failed = (each for each, status in statuses.items() if status)
    return next((each for each in failed if not lost_peer(tail(each))), None)


def find_suspect(statuses: Mapping[int, int], instances: int, tail: Callable[[int], bytes]) -> int:
    """When no cause has ended: one that is still ending after an error, or else the first."""
    for each in range(instances):
        if each not in statuses and _TRACEBACK.encode() in tail(each) and not lost_peer(tail(each)):
            return each
    return next(each for each, status in statuses.items() if status)


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    advice = ", which often means that memory ran out" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){advice}"


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status
