"""What the instances of a poprun job tell each other. Without a launcher there is just one."""

import io
from collections.abc import Callable
from typing import TypeVar

import torch

import popdist
import popdist.collectives
from classifier.errors import UsageError

T = TypeVar("T")

instance = popdist.getInstanceIndex
instances = popdist.getNumInstances


def start() -> None:
    if popdist.isPopdistEnvSet():
        popdist.init()


def is_primary() -> bool:
    return instance() == 0


def wait() -> None:
    if instances() > 1:
        popdist.synchronize()


def gather(values: torch.Tensor) -> torch.Tensor:
    """Every instance's ``values``, along a new first axis."""
    return popdist.collectives.allGather(values) if instances() > 1 else values[None]


def total(*values: float) -> list[float]:
    return gather(torch.tensor(values, dtype=torch.float64)).sum(dim=0).tolist()


def from_primary(produce: Callable[[], T]) -> T:
    """Call ``produce`` in the first instance, and give all of them its result or its UsageError.

    So only the first host needs to see the checkpoints. The result must be plain data and tensors.
    """
    if instances() == 1:
        return produce()
    buffer = io.BytesIO()
    if is_primary():
        try:
            torch.save((produce(), None), buffer)
        except UsageError as error:
            torch.save((None, str(error)), buffer)
    payload = torch.zeros(popdist.collectives.broadcast(buffer.tell()), dtype=torch.uint8)
    if is_primary():
        payload = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    received = io.BytesIO(popdist.collectives.broadcast(payload).numpy())
    result, problem = torch.load(received, weights_only=True)
    if problem:
        raise UsageError(problem)
    return result
