"""The GPU check times one piece of work at a time, and says what disturbed it."""

import threading
import time

from benchmarks.gpu_check import Turns


def test_turns_wait_for_everything_to_be_ready_and_never_overlap():
    turns, log = Turns(["tests", "a", "b"], time.monotonic() + 60), []

    def work(name):
        with turns.turn(name):
            log.append("start")
            time.sleep(0.02)
            log.append("end")
        log.append("after")

    threads = [threading.Thread(target=work, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    time.sleep(0.2)
    log.append("ready")
    turns.leave("tests")
    for thread in threads:
        thread.join()
    assert log == ["ready", "start", "end", "start", "end", "after", "after"]
    assert turns.disturbed == {"a": [], "b": []}


def test_after_the_deadline_a_slow_job_holds_nobody_up():
    turns = Turns(["quick", "slow"], time.monotonic())
    with turns.turn("quick"):
        assert turns.disturbed == {"quick": ["slow"]}
