"""One host's instances, run by torchelastic, with their output relayed as messages."""

import contextlib
import logging
import os
import queue
import select
import signal
import sys
import threading
import time

from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs, start_processes

from tremula import compat
from tremula.poprun import descendants, instance, messages
from tremula.poprun.job import Job
from tremula.runtime import cores

_CHUNK = 1 << 16
_POLL_SECONDS = 0.02
_STREAMS = ("stdout", "stderr")


class _Pipes(LogsSpecs):
    """Pipes in place of torchelastic's log files, whose reader would hold progress bars back."""

    def __init__(self, instances: range) -> None:
        super().__init__()
        self.readers: dict[int, tuple[int, str]] = {}
        self._paths: dict[str, dict[int, str]] = {stream: {} for stream in _STREAMS}
        for local_index, number in enumerate(instances):
            for stream in _STREAMS:
                reader, writer = os.pipe()
                os.set_blocking(reader, False)
                self.readers[reader] = (number, stream)
                self._paths[stream][local_index] = f"/dev/fd/{writer}"

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        return LogsDest(
            stdouts=self._paths["stdout"],
            stderrs=self._paths["stderr"],
            error_files=dict.fromkeys(envs, ""),
        )

    @property
    def root_log_dir(self) -> str:
        return os.devnull


class Workers:
    """Starts the instances. Only a second thread writes to the supervisor, which may be slow."""

    def __init__(self, job: Job, host: int, address: str, port: int, channel: int) -> None:
        self._job = job
        self._channel = channel
        self._exits: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
        self._finished = threading.Event()
        numbers = job.instances_on(host)
        shares = cores.share_out(cores.usable_cores(), len(numbers), cores.container_quota())
        arguments, environments = {}, {}
        for local_index, (number, share) in enumerate(zip(numbers, shares, strict=True)):
            cpus = ",".join(map(str, share.cpus)) if job.pin_cores else ""
            keep = "keep" if number == 0 else "close"
            arguments[local_index] = ("-I", "-S", instance.__file__, cpus, keep, *job.command)
            environments[local_index] = {
                "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(share.threads),
                "PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"),
                **job.instance_environment.get(str(number), {}),
                **job.variables(host, number, address, port),
            }
            if job.compat:
                environments[local_index] |= compat.variables(
                    {**os.environ, **environments[local_index]}
                )
        # The supervisor reports what happens, once for the whole job.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
        self._pipes = _Pipes(numbers)
        self._context = start_processes(
            "instance", sys.executable, arguments, environments, self._pipes
        )
        self._running = {pid: numbers[index] for index, pid in self._context.pids().items()}
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def poll(self) -> None:
        """Report instances that have ended. Whether the rest go on is the supervisor's decision."""
        for pid, status in descendants.reap():
            if pid in self._running:
                self._exits.put((self._running.pop(pid), status))

    def stop(self, number: int) -> None:
        """End the instances and all that they started, first by the signal and then by force."""
        deadline = time.monotonic() + self._job.stop_timeout
        self.poll()
        with contextlib.suppress(ProcessLookupError):
            self._context.close(signal.Signals(number), self._job.stop_timeout)
        descendants.end_all(number, deadline, signalled_groups=self._running)
        self._finished.set()
        self._relay.join()

    def _relay_output(self) -> None:
        waiting = select.poll()
        for reader in self._pipes.readers:
            waiting.register(reader, select.POLLIN)
        with contextlib.suppress(BrokenPipeError):  # The supervisor has gone, so a stop follows.
            while not self._finished.is_set():
                for reader, _ in waiting.poll(_POLL_SECONDS * 1000):
                    self._forward(reader, _CHUNK)
                while not self._exits.empty():
                    number, status = self._exits.get()
                    self._drain()  # Last words come before the news of the exit.
                    messages.send(self._channel, "exit", instance=number, status=status)
            self._drain()

    def _drain(self) -> None:
        for reader in self._pipes.readers:
            self._forward(reader, 16 * _CHUNK)  # The most that a pipe can be made to hold.

    def _forward(self, reader: int, limit: int) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(reader, limit).decode("latin-1")
            number, stream = self._pipes.readers[reader]
            messages.send(self._channel, "output", instance=number, stream=stream, data=data)
