"""Tells what a piece of Python does with real tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


@contextlib.contextmanager
def watching(
    ran: Callable[[Any, Sequence[Any], Any], None],
    read: Callable[[Tensor, int | None], None],
    written_out: Mapping[Any, Callable[..., Any]],
) -> Iterator[None]:
    """``ran`` hears of each primitive operator, with its operands and its result.

    ``read`` hears of what bypasses operators: a tensor's address, or with None, its values.
    An operator in ``written_out`` runs as that function, and is watched from inside.
    """

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            with self:
                result = op.decompose(*args, **(kwargs or {}))
            if result is NotImplemented:
                ran(op, args, result := op(*args, **(kwargs or {})))
            return result

    class Reads(TorchFunctionMode):
        def __torch_function__(self, f: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if f in written_out:
                with self:
                    return written_out[f](*args, **(kwargs or {}))
            result = f(*args, **(kwargs or {}))
            if f in (Tensor.data_ptr, Tensor.tolist, Tensor.numpy, Tensor.untyped_storage):
                read(args[0], result if f is Tensor.data_ptr else None)
            return result

    with Operators(), Reads():
        yield
