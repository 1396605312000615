"""The small decisions that all processes must take alike."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tremula.errors import DeviceError
from tremula.plan import Plan
from tremula.runtime import process_group


class Agreement:
    def __init__(self, plan: Plan) -> None:
        self.alone, self._leads = plan.processes == 1, plan.process_index == 0
        process_group.ensure(plan.process_index, plan.processes)

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        if self.alone:
            return list(numbers)
        # A group that the user started may have NCCL only.
        device = "cpu" if "gloo" in dist.get_backend_config() else "cuda"
        tensor = torch.tensor(numbers, dtype=torch.int64, device=device)
        with _reporting_failure():
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all(self, condition: bool) -> bool:
        return not self.maximum([not condition])[0]

    def from_first(self, number: int) -> int:
        """Offer this to ``maximum`` to get the first process's non-negative number."""
        return number if self._leads else 0

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give tensors with a replica axis the values of the first replica of all."""
        for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
            alike = [tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind]
            first = torch.cat([tensor[0].flatten() for tensor in alike])
            if not self.alone:
                with _reporting_failure():
                    dist.broadcast(first, 0)
            for tensor, part in zip(alike, first.split([t[0].numel() for t in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape[1:]))


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(
            f"Another process has failed or stopped ({error}). Look for its error. All processes "
            "must call the model the same number of times."
        ) from error
