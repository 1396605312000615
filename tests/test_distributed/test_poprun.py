"""poprun as a command. Most instances are shell scripts, which start quickly."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.test_distributed.support import POPRUN, Run, needs_linux, run, wait_until

pytestmark = needs_linux

# Instance 1 ignores polite signals, and both leave a daemon behind that does too.
STUBBORN = """
(trap '' INT TERM; setsid sleep 999 &)
if [ $RANK = 1 ]; then trap '' INT TERM; else trap 'echo saved; exit' INT TERM; fi
echo $PPID > agent.$RANK; mv agent.$RANK up.$RANK
sleep 999 & wait
"""

SLOW_TO_DIE = """
import atexit, time, torch, popdist
popdist.init()
if popdist.getInstanceIndex() == 1:
    atexit.register(lambda: (popdist.finalizeBackend(), time.sleep(999)))
    raise ValueError("the real cause")
popdist.synchronize()
"""


@pytest.fixture
def remote_shell(tmp_path):
    """Acts as ssh does, but stays here: a banner, a bare environment, and one line of shell."""
    script = tmp_path / "remote shell"
    script.write_text(
        'if [ "$1" = down ]; then echo "no route to down" >&2; exit 255; fi\n'
        'echo Welcome; cd /; exec env -i PATH="$PATH" sh -c "$2"\n'
    )
    return f"--remote-shell=sh {shlex.quote(str(script))}"


def test_instances_get_their_place_cores_input_and_labels(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = """
    echo "place $RANK $OMPI_COMM_WORLD_RANK $POPDIST_REPLICA_INDEX_OFFSET $ONLY [$(cat)] $1"
    echo "cpus $OMP_NUM_THREADS" $("$2" -c 'import os; print(*os.sched_getaffinity(0))')
    echo "warning" >&2; seq 30000; (setsid sleep 999 &); printf unfinished
    """
    job = run(
        *POPRUN,
        *("--num-instances=2", "--num-replicas=8", "--num-ilds=1", "--only-stderr-from-instance=1"),
        *("--instance-mpi-local-args=1:-x ONLY=one", "--mpi-global-args=--output-filename logs"),
        *("sh", "-c", script, "sh", "$a 'b' ;c", sys.executable),
        text=b"typed",
        cwd=tmp_path,
    )
    assert job.status == 0
    assert job.err == "poprun: accepted without effect: --num-ilds\n[1,1]<stderr>:warning\n"
    shares = []
    for index, place in enumerate(["0 0 0  [typed]", "1 1 4 one []"]):
        logged = (tmp_path / f"logs/1/rank.{index}/stdout").read_text().split("\n")
        assert logged[0] == f"place {place} $a 'b' ;c"
        assert logged[2:] == [*map(str, range(1, 30001)), "unfinished"]
        shown = re.findall(rf"^\[1,{index}\]<stdout>:(.*)", job.out, re.MULTILINE)
        assert "".join(shown) == "".join(logged)
        threads, *cpus = map(int, logged[1].split()[1:])
        assert 1 <= threads <= len(cpus)
        shares += cpus
    if len(os.sched_getaffinity(0)) > 1:
        assert sorted(shares) == sorted(os.sched_getaffinity(0))


def test_a_progress_bar_shows_before_its_line_ends_and_a_closed_reader_stops_the_job():
    script = r"printf '\r50%%'; read go; while :; do echo more; done"
    with Run(*POPRUN, "sh", "-c", script) as job:
        expected = b"\r[1,0]<stdout>:50%"
        assert job.process.stdout.read(len(expected)) == expected
        job.process.stdout.close()
        job.process.stdin.close()
        assert job.process.wait(60) == 128 + signal.SIGPIPE
        assert not job.processes()


def test_a_killed_instance_stops_the_rest(tmp_path):
    script = f"""
    if [ $RANK = 2 ]; then
        while [ ! -e up.0 -o ! -e up.1 ]; do sleep 0.05; done; echo last words >&2; kill -9 $$
    fi {STUBBORN}"""
    options = ("--num-instances=3", "--stop-timeout=1", "--only-output-from-instance=0")
    job = run(*POPRUN, *options, "sh", "-c", script, cwd=tmp_path)
    assert (job.status, job.out) == (137, "[1,0]<stdout>:saved\n")
    *_, report, last = job.err.splitlines()
    assert report.startswith("poprun: instance 2 on localhost was ended by signal 9")
    assert last == "[1,2]<stderr>:last words"


def test_the_real_error_comes_last_even_if_a_peer_ends_first():
    job = run(*POPRUN, "--num-instances=2", sys.executable, "-c", SLOW_TO_DIE)
    assert job.status == 1
    report = job.err[job.err.index("poprun: instance 1 on localhost failed") :]
    assert "[1,0]" not in report and report.endswith("ValueError: the real cause\n")


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("poprun", signal.SIGINT, 130),
        ("poprun", signal.SIGTERM, 143),
        ("poprun", signal.SIGKILL, -9),
        ("agent", signal.SIGKILL, 1),
    ],
)
def test_no_process_is_left_after_a_signal(tmp_path, victim, number, status):
    options = ("--num-instances=2", "--stop-timeout=1")
    with Run(*POPRUN, *options, "sh", "-c", STUBBORN, cwd=tmp_path) as job:
        wait_until(lambda: len(list(tmp_path.glob("up.*"))) == 2)
        if victim == "poprun":
            os.killpg(job.process.pid, number)  # As a terminal does.
        else:
            os.kill(int((tmp_path / "up.0").read_text()), number)
        assert job.finish().status == status
        if status < 0:
            wait_until(lambda: not job.processes())
        assert not job.processes()
        if status > 128:
            assert job.out == "[1,0]<stdout>:saved\n"
            assert job.err.endswith(f"poprun: stopped by {number.name}.\n")


def test_words_and_variables_reach_another_host_unchanged(tmp_path, remote_shell):
    awkward = 'it\'s $(a) `b`; "c" é'
    folder = tmp_path / awkward
    folder.mkdir()
    job = run(
        *POPRUN,
        *("--host=elsewhere", remote_shell, "--mpi-local-args=-x GIVEN", "--tag-output=no"),
        *(
            "sh",
            "-c",
            'printf "%s\\n" "$1" "$GIVEN" "$PYTHONPATH" "$(pwd -P)" "$HELD"',
            "sh",
            awkward,
        ),
        env={"GIVEN": awkward, "PYTHONPATH": awkward, "HELD": "back"},
        cwd=folder,
    )
    assert (job.status, job.err) == (0, "[elsewhere] Welcome\n")
    assert job.out.splitlines() == [awkward, awkward, awkward, str(Path(folder).resolve()), ""]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--num-instances=3 --num-replicas=4 true", 2, "must be a multiple"),
        ("--num-instances=2 --ipus-per-replica=33 true", 1, "Set TREMULA_IPUS to 128"),
        (
            "--host=localhost,down --host-subnet=lo true",
            1,
            r"not start on down.*\nno route to down",
        ),
        ("--host=localhost,up --host-subnet=nowhere0 true", 1, "no interface in 'nowhere0'"),
        ("--host=up --remote-python=/missing true", 1, "that /missing has this version"),
        ("--host=up --remote-shell=/missing true", 2, "Cannot run '/missing'"),
        ("missing.py", 127, "Put `python3` in front"),
    ],
)
def test_jobs_that_cannot_start(remote_shell, words, status, message):
    with Run(*POPRUN, remote_shell, *words.split()) as job:
        assert job.finish().status == status
        assert re.search(message, job.err) and "Traceback" not in job.err
        wait_until(lambda: not job.processes())
