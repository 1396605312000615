"""Lets compiled code call kernels without Python.

A kernel's Python function allocates, takes views, and calls C. With static shapes it does the
same every time, so its first call is recorded, and ``replay.h`` repeats that. A function whose
work depends on its tensors' values goes on running in Python.
"""

import ctypes
from typing import Any

import torch

from tremula._torch import inductor
from tremula.backends.portable import REPLAYS, run_opaque
from tremula.backends.recording import Recorder

_driver: ctypes.PyDLL | None = None
_tried: set[object] = set()


def serve(driver: ctypes.PyDLL) -> None:
    """The first driver that a process loads serves it for good."""
    global _driver
    if _driver is None:
        _driver = driver
        for operator in REPLAYS:
            driver.tremula_serve(operator.name().encode(), _run_in_python)


def _run_in_python(handles: list[Any], number: int) -> list[Any]:
    assert _driver is not None
    inputs = inductor.from_handles(handles)
    case = (number, torch.get_num_threads(), *((x.shape, x.stride(), x.dtype) for x in inputs))
    if case in _tried:
        return inductor.to_handles(run_opaque(inputs, number))
    _tried.add(case)
    recorder = Recorder(_driver, inputs)
    results = recorder.run(lambda given: run_opaque(given, number))
    if words := recorder.words(results):
        words = [number, torch.get_num_threads(), *words]
        _driver.tremula_keep((ctypes.c_int64 * len(words))(*words))
    return inductor.to_handles(results)
