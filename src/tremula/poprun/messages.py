"""Messages between the supervisor and an agent: one line of JSON each, after a mark.

    supervisor -> agent   job(job, host), start(address, port), stop(signal)
    agent -> supervisor   ready(address, port), output(instance, stream, data),
                          exit(instance, status), error(text)

The mark carries the format's version, and tells messages from whatever a login script prints.
The end of an agent's input means stop, so a supervisor that is killed leaves nothing behind.
"""

import json
import os
import select
from typing import Any

_MARK = b"@poprun-1 "
Message = dict[str, Any]


def send(descriptor: int, kind: str, **fields: Any) -> None:
    write_all(descriptor, _MARK + json.dumps({"kind": kind, **fields}).encode() + b"\n")


def parse(line: bytes) -> tuple[bytes, Message | None]:
    """The stray text in a line, and its message. A line that was cut short is all stray."""
    stray, mark, body = line.partition(_MARK)
    try:
        return stray, json.loads(body) if mark else None
    except ValueError:
        return line, None


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:  # Some callers hand us a non-blocking terminal or pipe.
            select.select([], [descriptor], [])
