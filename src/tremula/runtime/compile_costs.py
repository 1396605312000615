"""What compiling a step would save and cost, in seconds.

This counts work and never reads a clock, so that it says the same in every run.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from tremula.graph import is_pointwise, new_bytes
from tremula.transforms.routine import Routine

_DISPATCH = {"cpu": 3e-6, "cuda": 8e-6}
_BYTES_PER_SECOND = {"cpu": 4e9, "cuda": 400e9}
"""Of results, whose operands must be read too."""
_START = 6.0
_COMPILE_ROUTINE = 3.0
_COMPILE_POINTWISE = 0.01
_COMPILE_OTHER = 0.12
_MOST_WORKERS = 4
"""Each takes half a gigabyte."""
_LEAST_LOSS = 0.1
"""The share of a compilation's time that training loses even if it keeps its threads."""
_SHARED_BYTES = 2**17
"""PyTorch gives a smaller result to one thread."""


class Costs(NamedTuple):
    saving: float
    """Of one call: dispatch, and element-wise passes over memory."""
    remainder: float
    """The least that a compiled call still takes: the other operators' passes."""
    wait: float
    """For the compiler."""
    price: float
    """What training loses while the compiler runs beside it."""


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_cores(beside: bool) -> tuple[int, int]:
    """How many workers compile, and how many threads are left to train ``beside`` them.

    OpenMP's threads spin and wait for each other, so a worker cannot share a core with one: it
    would either starve, or slow training several times over.
    """
    cores, threads = _cores(), torch.get_num_threads()
    workers = min(max(cores - threads, cores // 4, 1) if beside else cores, _MOST_WORKERS)
    return workers, max(min(threads, cores - workers), 1) if beside else threads


def _fuses(node: fx.Node) -> bool:
    return is_pointwise(node) or node.target is torch.ops.aten._to_copy.default


def estimate(runs: Mapping[Routine, int]) -> Costs:
    """``runs`` says how often one call runs each routine."""
    saving, remainder, wait, threads = 0.0, 0.0, _START, 1
    for routine, count in runs.items():
        kind = routine.device.type
        for node in routine.for_direct.graph.nodes:
            size = new_bytes(node)
            passes = count * size / _BYTES_PER_SECOND[kind]
            saving += count * _DISPATCH[kind] + (passes if _fuses(node) else 0)
            remainder += 0 if _fuses(node) else passes
            if kind == "cpu" and size > _SHARED_BYTES:
                threads = torch.get_num_threads()
        nodes = filter(new_bytes, routine.graph.nodes)
        wait += _COMPILE_ROUTINE
        wait += sum(_COMPILE_POINTWISE if _fuses(n) else _COMPILE_OTHER for n in nodes)
    loss = 1 - share_of_cores(beside=True)[1] / threads if _cores() > 1 else 1
    return Costs(saving, remainder, wait, wait * max(loss, _LEAST_LOSS))
