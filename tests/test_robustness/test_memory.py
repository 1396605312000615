"""Long runs and many models take no more memory, files or threads as they go."""

import ctypes
import gc
import os
import platform
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import poptorch
from tests.test_robustness.support import Counting, Network, Session, data, onnx_model, trainer_of

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")


class Usage(NamedTuple):
    megabytes: float
    objects: int
    files: int
    threads: int


def usage():
    gc.collect()
    objects = len(gc.get_objects())
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory does not count.
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    megabytes = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    files = len(os.listdir("/proc/self/fd"))
    return Usage(megabytes, objects, files, threading.active_count())


def assert_flat(work, times, megabytes):
    """The first tenth warms up."""
    for _ in range(times // 10):
        work()
    before = usage()
    for _ in range(times - times // 10):
        work()
    growth = Usage(*(now - then for now, then in zip(usage(), before, strict=True)))
    print(growth)
    assert growth.megabytes < megabytes and growth.objects < times / 2, growth
    assert growth.files <= 0 and growth.threads <= 0, growth


@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_100_000_steps(backend):
    model, options = Counting(1), poptorch.Options().deviceIterations(10)
    options.Tremula.backend(backend)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 1.0))
    assert_flat(lambda: trainer(torch.ones(10)), 10_000, megabytes=2)
    assert trainer.summary().backend == backend and model.weights[0].eq(-100_000).all()


def test_200_models():
    """Each has about 1 MB of state. They are destroyed, or dropped, or kept off chip in turn."""
    turns = iter(range(200))

    def live_and_die():
        turn, options = next(turns), poptorch.Options()
        options.Tremula.backend("direct")
        if turn % 4 == 3:
            Session(*onnx_model()).train([0])
            return
        location = poptorch.TensorLocationSettings().useOnChipStorage(turn % 4 != 2)
        options.TensorLocations.setOptimizerLocation(location)
        trainer, _ = trainer_of(Network(width=8192), options, "SGD", momentum=0.9)
        trainer(*data(2))
        if turn % 4 == 0:
            trainer.destroy()

    assert_flat(live_and_die, 200, megabytes=30)
