"""Runs the CUDA tests and part of the benchmark in a fixed time, and writes one file of results.

It needs no network. Most of the time goes on compiling, so the tests and all the work start at
once. When they are ready, the work is timed one piece at a time.
"""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import output
from benchmarks.processes import Remote
from benchmarks.speed import Measurement, Race, Settings
from benchmarks.workloads import REAL, WORKLOADS
from tremula.files import replacing

ROOT = Path(__file__).parents[1]
_WORK = ("mlp", "resnet", "bert", "resnet50", "bert-mlm", "llama-bf16")
_OURS, _PEER = "Tremula, compiled", "torch.compile"
_GENERAL_TESTS = (
    *("test_engine/test_training.py", "test_engine/test_stages.py", "test_engine/test_random.py"),
    *("test_engine/test_bad_data.py", "test_poptorch/test_calls.py"),
    *("test_poptorch/test_weights.py", "test_popart/test_session_data.py", "test_promises"),
)
"""They do not mention a GPU, but run on one if it is there."""
_READY_BY = 0.8
"""The share of the time after which timing starts, even if something is still compiling."""


class Turns:
    """Lets one job at a time have the machine, once no other is busy or ``deadline`` has come."""

    def __init__(self, jobs: Sequence[str], deadline: float) -> None:
        self._busy, self._deadline = set(jobs), deadline
        self._waiting: set[str] = set()
        self._changed, self._machine = threading.Condition(), threading.Lock()
        self.disturbed: dict[str, list[str]] = {}
        """For each job, those that were still busy in its turn."""

    def leave(self, job: str) -> None:
        with self._changed:
            self._busy.discard(job)
            self._changed.notify_all()

    @contextlib.contextmanager
    def turn(self, job: str) -> Iterator[None]:
        """Ends only when the others that are waiting have had theirs."""
        with self._changed:
            self.leave(job)
            self._waiting.add(job)
            self._changed.wait_for(lambda: not self._busy, self._deadline - time.monotonic())
        try:
            with self._machine:
                self.disturbed[job] = sorted(self._busy)
                yield
        finally:
            with self._changed:
                self._waiting.discard(job)
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._waiting)


class _TurnTakingRace(Race):
    def __init__(self, name: str, settings: Settings, turns: Turns) -> None:
        super().__init__(name, WORKLOADS[name], settings)
        self._turns = turns
        self.measurements: list[Measurement] = []
        self.state = "was not ready in time"

    def _time(self, running: list[tuple[Measurement, Remote]]) -> None:
        with self._turns.turn(self._name):
            super()._time(running)
            self.measurements = [measurement for measurement, _ in running]
            self.state = "was timed, but its checks did not finish"

    def go(self) -> None:
        # In a real model, the default back end also runs the forms without dropout or kinks.
        sides = [_OURS, _PEER, "eager", *["Tremula"] * (self._name in REAL)]
        try:
            self.measurements = self.run(sides)
            self.state = "failed" if any(m.failure for m in self.measurements) else "agrees"
        except Exception:
            self.state = f"failed:\n\n```text\n{traceback.format_exc()}```"
        self._turns.leave(self._name)


def _start_tests(log: Path, device: str, paths: Sequence[str]) -> subprocess.Popen[bytes]:
    marked = [str(p) for p in ROOT.glob("tests/*/test_*.py") if "mark.cuda" in p.read_text()]
    paths = paths or [*marked, "tests/test_cuda", *(f"tests/{name}" for name in _GENERAL_TESTS)]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["--continue-on-collection-errors", "--disable-warnings", "-k", "not interpreted"]
    command += ["-n", str(len(os.sched_getaffinity(0)) // 3), *paths]
    environment = os.environ | {"TREMULA_DEVICE": device, "OMP_NUM_THREADS": "1"}
    with log.open("wb") as file:
        return subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )


def _finish_tests(tests: subprocess.Popen[bytes], deadline: float) -> str:
    try:
        return "FAILED" if tests.wait(deadline - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # pytest then reports those that have run.
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(10)
        return "DID NOT FINISH"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tests.pid, signal.SIGKILL)


def _machine(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else "A REHEARSAL ON THE CPU"
    versions = [f"{each} {importlib.metadata.version(each)}" for each in ("torch", "transformers")]
    cores = len(os.sched_getaffinity(0))
    return f"{name}, {cores} cores; Python {platform.python_version()}, {', '.join(versions)}"


def _speeds(races: dict[str, _TurnTakingRace], turns: Turns) -> Iterator[str]:
    rows = []
    for name, race in races.items():
        seconds = {m.side: m.median for m in race.measurements if m.seconds and not m.failure}
        ratios = [
            f"{seconds[peer] / seconds[_OURS]:.2f}x" if {peer, _OURS} <= seconds.keys() else ""
            for peer in (_PEER, "eager")
        ]
        beside = ", ".join(turns.disturbed.get(name, ()))
        rows.append((name, *ratios, race.state.partition(":")[0], beside))
    heads = ("work", "times torch.compile", "times eager", "result", "disturbed by")
    yield output.table("Speed of the compiled back end", heads, rows)
    for name, race in races.items():
        if any(m.seconds for m in race.measurements):
            yield output.speed_table(name, race.measurements)
        else:
            failures = [f"{m.side}: {m.failure}" for m in race.measurements]
            yield "\n\n".join([f"### {name} {race.state}", *failures])


@contextlib.contextmanager
def _errors_to(log: Path) -> Iterator[None]:
    """Those of this process, and of all that it starts."""
    terminal = os.dup(2)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(terminal, 2)


def _warnings(log: Path) -> str:
    """A side that has fallen back, or has no CUDA graph, says so only here."""
    lines = log.read_text(errors="replace").splitlines()
    found = dict.fromkeys(line for line in lines if "Warning" in line or "cudagraph" in line)
    return "\n".join(["### Warnings\n\n```text", *found, "```"]) if found else "No side warned."


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=_WORK, metavar="NAME")
    parser.add_argument("--tests", nargs="+", default=(), metavar="PATH")
    parser.add_argument("--minutes", type=float, default=9, help="the limit (%(default)s)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--results", type=Path, default=Path("gpu-check.md"))
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. To rehearse without one, pass --device cpu.")
    if not args.results.parent.is_dir():
        parser.error(f"{args.results.parent} is not a folder")
    return args


def check(args: argparse.Namespace, scratch: Path) -> bool:
    start, limit, machine = time.monotonic(), 60 * args.minutes, _machine(args.device)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "3"  # Each of many processes has a pool.
    os.environ["TREMULA_POOL_DIR"] = str(scratch / "pool")
    turns = Turns(["tests", *args.work], start + _READY_BY * limit)
    settings = Settings(scratch, reuse=True, device=args.device, rounds=3)
    races = {name: _TurnTakingRace(name, settings, turns) for name in args.work}
    threads = [threading.Thread(target=race.go, daemon=True) for race in races.values()]
    tests = _start_tests(scratch / "tests.log", args.device, args.tests)
    for thread in threads:
        thread.start()
    verdict = _finish_tests(tests, start + _READY_BY * limit - 10)
    turns.leave("tests")
    for thread in threads:
        thread.join(start + limit - time.monotonic())
    summary, *tables = _speeds(races, turns)
    log = (scratch / "tests.log").read_text(errors="replace")
    head = f"# GPU check\n\n{machine}. It took {time.monotonic() - start:.0f} s."
    parts = [head, summary, _warnings(scratch / "stderr.log")]
    parts += [f"### The tests {verdict}\n\n```text\n{log}```", *tables]
    with replacing(args.results) as file:
        file.write(("\n\n".join(part.strip() for part in parts) + "\n").encode())
    print(f"{head}\n\n{summary}\nThe tests {verdict}. See {args.results}.", flush=True)
    return verdict == "passed" and all(race.state == "agrees" for race in races.values())


def main() -> None:
    args = _arguments()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        _errors_to(Path(scratch, "stderr.log")),
    ):
        good = check(args, Path(scratch))
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0 if good else 1)  # Work that ran out of time must not go on to its next side.


if __name__ == "__main__":
    main()
