import sys
from pathlib import Path

from tests.test_distributed.support import POPRUN, run


def test_replicas_in_two_processes_with_and_without_shards():
    command = (sys.executable, "-m", "tests.test_compile.two_processes")
    job = run(
        *POPRUN, "--num-instances", 2, "--num-replicas", 2, *command, cwd=Path(__file__).parents[2]
    )
    assert (job.status, job.out.count("equal")) == (0, 2), job.out + job.err
