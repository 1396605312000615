"""The entry point of ``poprun``."""

import os
import sys
from collections.abc import Sequence

from tremula.poprun import arguments
from tremula.poprun.console import Console
from tremula.poprun.job import Job, LaunchError
from tremula.poprun.supervisor import Supervisor


def main(words: Sequence[str] | None = None) -> int:
    """0 if every instance succeeds, 2 for a bad command line, or else the failure's status."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # Daemons start without these.
        os.set_inheritable(spare, True)
    os.close(spare)
    try:
        request = arguments.parse(sys.argv[1:] if words is None else words)
        if request is None:
            return 0
        console = Console(request.display)
        if request.hints:
            console.say(f"poprun: accepted without effect: {', '.join(request.hints)}")
        if request.print_topology:
            console.say(_describe(request.job))
        return Supervisor(request.job, request.remote, console).run()
    except LaunchError as error:
        print(f"poprun: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"poprun: {error}", file=sys.stderr)
        return 1


def _describe(job: Job) -> str:
    each = job.replicas // job.instances
    return "\n".join(
        f"poprun: instance {instance} on {job.host_of(instance)}: replicas {instance * each} to "
        f"{(instance + 1) * each - 1}, {each * job.ipus_per_replica} IPUs"
        for instance in range(job.instances)
    )
