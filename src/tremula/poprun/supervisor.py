"""Runs a Job: starts the agents, shows the output, and decides when and why everything stops."""

import dataclasses
import math
import selectors
import signal
import time
from types import FrameType

from tremula.poprun import failure
from tremula.poprun.console import Console
from tremula.poprun.hosts import Host, Remote
from tremula.poprun.job import Job
from tremula.poprun.messages import Message

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_POLL_SECONDS = 0.05
_CAUSE_SECONDS = 2.0
"""How long to wait for the real cause, after an instance has failed for want of a peer."""
_AGENT_SECONDS = 10.0
"""How long an agent may take to stop, beyond the time that its instances get."""


@dataclasses.dataclass(frozen=True)
class _Outcome:
    status: int
    report: str = ""
    culprit: int | None = None
    """The instance whose error follows the report."""


class Supervisor:
    def __init__(self, job: Job, remote: Remote, console: Console) -> None:
        self._job = job
        self._remote = remote
        self._console = console
        self._hosts: list[Host] = []
        self._live: set[Host] = set()
        self._selector = selectors.DefaultSelector()
        self._started = False
        self._statuses: dict[int, int] = {}
        self._outcome: _Outcome | None = None
        self._blame_at = math.inf
        self._abandon_at = math.inf

    def run(self) -> int:
        """Run the job to its end, and return poprun's exit status."""
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        try:
            for index, name in enumerate(self._job.hosts):
                self._connect(index, name)
            while self._live and time.monotonic() < self._abandon_at:
                self._step()
        finally:
            self._stop(_Outcome(1))
            for host in self._live:
                host.wait()
        assert self._outcome is not None
        self._report(self._outcome)
        return self._outcome.status

    def _connect(self, index: int, name: str) -> None:
        if self._outcome is None:
            host = Host(name, self._remote)
            self._hosts.append(host)
            self._live.add(host)
            self._selector.register(host.output, selectors.EVENT_READ, host)
            self._selector.register(host.error_output, selectors.EVENT_READ, host)
            host.send("job", job=dataclasses.asdict(self._job), host=index)
            if self._outcome is not None:  # A signal came while it was starting.
                host.kill()

    def _step(self) -> None:
        for key, _ in self._selector.select(_POLL_SECONDS):
            host = key.data
            if key.fd == host.error_output:
                if not self._show_errors(host):
                    self._selector.unregister(key.fd)
            elif (lines := host.receive()) is None:
                self._selector.unregister(key.fd)
                self._on_agent_end(host)
            else:
                for stray, message in lines:
                    self._show_stray(host, stray)
                    if message is not None:
                        self._on_message(host, message)
        self._console.flush()
        if self._console.closed:
            self._stop(_Outcome(128 + signal.SIGPIPE, "stopped, as its output cannot be written."))
        if time.monotonic() >= self._blame_at:
            self._blame(
                failure.find_suspect(self._statuses, self._job.instances, self._console.tail)
            )

    def _on_message(self, host: Host, message: Message) -> None:
        match message["kind"]:
            case "output":
                data = message["data"].encode("latin-1")
                self._console.write(message["instance"], message["stream"], data)
            case "ready":
                host.ready = message
                if all(each.ready for each in self._hosts) and self._outcome is None:
                    self._start()
            case "exit":
                self._on_exit(message["instance"], message["status"])
            case "error":
                self._stop(_Outcome(1, f"on {host.name}: {message['text']}"))

    def _start(self) -> None:
        store = self._hosts[0].ready or {}
        self._started = True
        for host in self._hosts:
            host.send("start", address=store["address"], port=store["port"])

    def _on_exit(self, instance: int, status: int) -> None:
        self._statuses[instance] = status
        everyone = len(self._statuses) == self._job.instances
        if (cause := failure.find_cause(self._statuses, self._console.tail)) is not None:
            self._blame(cause)
        elif any(self._statuses.values()):
            wait = 0 if everyone else _CAUSE_SECONDS
            self._blame_at = min(self._blame_at, time.monotonic() + wait)
        elif everyone:
            self._stop(_Outcome(0))

    def _blame(self, instance: int) -> None:
        self._blame_at = math.inf
        status = self._statuses.get(instance)
        what = "failed" if status is None else failure.describe_status(status)
        report = f"instance {instance} on {self._job.host_of(instance)} {what}."
        done = [str(each) for each, code in self._statuses.items() if code == 0]
        if done and failure.lost_peer(self._console.tail(instance)):
            report += f" It still needed a peer, but instance {', '.join(done)} had finished."
        self._stop(_Outcome(failure.shell_status(status or 1), report, instance))

    def _on_agent_end(self, host: Host) -> None:
        self._live.discard(host)
        status = host.wait()
        self._show_errors(host)
        if host.ready:
            report = f"lost {host.name}: its agent {failure.describe_status(status)}."
        else:
            report = (
                f"could not start on {host.name}. Check that the remote shell logs in without a "
                f"prompt, and that {self._remote.python} has this version of Tremula there."
            )
        self._stop(_Outcome(1, "\n".join([report, *failure.last_error(host.errors)])))

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        """Acts at once, since the main loop may be stuck writing to a reader that has paused."""
        outcome = _Outcome(128 + number, f"stopped by {signal.Signals(number).name}.")
        if self._outcome is None:
            # Agents can finish without us, so the alarm's default action may end this process.
            signal.alarm(math.ceil(self._job.stop_timeout + 2 * _AGENT_SECONDS))
        self._stop(outcome, number if number == signal.SIGINT else signal.SIGTERM)

    def _stop(self, outcome: _Outcome, number: int = signal.SIGTERM) -> None:
        """The first reason to stop is the one that counts."""
        if self._outcome is None:
            self._outcome = outcome
            self._abandon_at = time.monotonic() + self._job.stop_timeout + _AGENT_SECONDS
            for host in self._hosts:
                host.send("stop", signal=number)
                if not self._started and not host.ready and outcome.status:
                    host.kill()

    def _show_errors(self, host: Host) -> bool:
        data = host.read_errors()
        self._show_stray(host, data or b"")
        return data is not None

    def _show_stray(self, host: Host, data: bytes) -> None:
        for line in data.decode(errors="replace").splitlines():
            self._console.say(f"[{host.name}] {line}")

    def _report(self, outcome: _Outcome) -> None:
        self._console.flush(everything=True)
        for host in self._live:
            self._console.say(f"poprun: {host.name} did not confirm that its instances stopped.")
        if outcome.report:
            self._console.say(f"poprun: {outcome.report}")
        if outcome.culprit is not None:
            label = self._console.label(outcome.culprit, "stderr")
            for line in failure.last_error(self._console.tail(outcome.culprit)):
                self._console.say(label + line)
