"""``python -m tremula.poprun.agent [INPUT]``: runs one host's part of a job.

It is two processes. The outer one only waits, and clears up if the inner one is killed; the
inner one stops the job if the outer one is. INPUT is a descriptor for instance 0's input.
"""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
import traceback

from tremula.errors import TremulaError
from tremula.poprun import descendants, messages
from tremula.poprun.job import Job, LaunchError
from tremula.runtime import network, pool

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_SECONDS = 0.02


def main() -> None:
    descendants.adopt_orphans()
    if inner := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(inner, 0)[1])
        descendants.end_all(signal.SIGKILL, time.monotonic())
        sys.exit(status if status >= 0 else 128 - status)
    descendants.adopt_orphans()
    descendants.signal_when_parent_dies(signal.SIGTERM)
    # Keep the channel away from the instances, and from anything that prints.
    commands, channel = os.dup(0), os.dup(1)
    os.dup2(int(sys.argv[1]) if sys.argv[1:] else os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[messages.Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(commands, inbox), daemon=True).start()
    status = 1
    try:
        _serve(inbox, channel)
        status = 0
    except TremulaError as error:
        messages.send(channel, "error", text=str(error))
    except BaseException:
        traceback.print_exc()
    finally:
        descendants.end_all(signal.SIGKILL, time.monotonic())
        os._exit(status)  # Unloading PyTorch would only make the user wait.


def _listen(commands: int, inbox: "queue.SimpleQueue[messages.Message]") -> None:
    with contextlib.suppress(OSError), open(commands, "rb") as lines:
        for line in lines:
            if message := messages.parse(line)[1]:
                inbox.put(message)
    inbox.put({"kind": "stop", "signal": signal.SIGTERM})


def _serve(inbox: "queue.SimpleQueue[messages.Message]", channel: int) -> None:
    if (message := inbox.get())["kind"] != "job":
        return
    job, host = Job(**message["job"]), message["host"]
    address = _prepare(job, host)

    from tremula.poprun.workers import Workers
    from tremula.runtime.process_group import serve_store

    store = serve_store(address) if host == 0 else None
    messages.send(channel, "ready", address=address, port=store.port if store else None)
    if (message := inbox.get())["kind"] != "start":
        return
    workers = Workers(job, host, message["address"], message["port"], channel)
    for number in _STOP_SIGNALS:  # In place of torchelastic's handlers, which raise anywhere.
        signal.signal(number, lambda number, _: inbox.put({"kind": "stop", "signal": number}))
    while inbox.empty():
        workers.poll()
        time.sleep(_POLL_SECONDS)
    workers.stop(inbox.get()["signal"])


def _prepare(job: Job, host: int) -> str:
    """Take over the job's folder and variables, check the pool, and choose an address."""
    os.environ.update(job.environment)
    try:
        os.chdir(job.folder)
    except OSError as error:
        raise LaunchError(
            f"Cannot enter {job.folder!r}: {error.strerror}. Start poprun in a folder that every "
            "host has."
        ) from error
    instances = len(job.instances_on(host))
    ipus = pool.group_size(job.replicas // job.instances * job.ipus_per_replica)
    if job.needs_ipus and instances * ipus > pool.size():
        raise LaunchError(
            f"{instances} instances of {ipus} IPUs do not fit in the pool of {pool.size()}. "
            f"Set TREMULA_IPUS to {instances * ipus}, or use more hosts."
        )
    address = _choose_address(job, host)
    for name, value in network.socket_environment(address).items():
        os.environ.setdefault(name, value)
    return address


def _choose_address(job: Job, host: int) -> str:
    if len(job.hosts) == 1:
        return network.LOOPBACK
    if job.subnet:
        return network.address_in(job.subnet)
    # This host's own name comes first. It may be an alias that only the remote shell knows.
    for name in [job.hosts[host], *job.hosts, *os.environ.get("SSH_CONNECTION", "").split()[:1]]:
        if address := network.address_towards(name.rpartition("@")[2]):
            return address
    raise LaunchError("Cannot tell which address the other hosts reach. Pass --host-subnet.")


if __name__ == "__main__":
    main()
