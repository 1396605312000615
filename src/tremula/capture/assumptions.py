"""Values that code reads only to find what is nearly always so, as in ``if x.min() < 0: raise``.

The capture takes the usual way, and the Program checks on each call that this was right.
"""

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tremula._torch.modules import ASSERTIONS, CHECK_ALL
from tremula.capture.scope import current_recorder, is_known
from tremula.errors import TremulaError
from tremula.graph import value
from tremula.program import Program

aten = torch.ops.aten
_FAILED_CHECK = "The data fails a check that the model makes, which would raise an error here."
_PASSED_OVER = {"PRECALL", "TO_BOOL", "NOP", "NOT_TAKEN", "EXTENDED_ARG"}
_ALWAYS_JUMP = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


def assume(condition: Tensor, message: str) -> None:
    """A call whose data makes any of ``condition`` false raises ``message``, at no cost."""
    current_recorder().assume(condition, message)


def is_assumption(program: Program, error: TremulaError) -> bool:
    """Whether a call failed only because its data is not as the capture assumed."""
    return any(k.kind == "assumption" and k.name[1] == error.message for k in program.graph.outputs)


def _truth_that_does_not_raise(frame: FrameType) -> bool | None:
    """What the frame's present test must find, if any other answer leads only to a ``raise``."""
    if frame.f_code is CHECK_ALL:
        return True
    code = list(dis.get_instructions(frame.f_code))
    position = {instruction.offset: index for index, instruction in enumerate(code)}

    def always_raises(start: int) -> bool:
        seen, work = set(), [start]
        while work:
            if (index := work.pop()) in seen:
                continue
            seen.add(index)
            instruction = code[index]
            if instruction.opname.startswith(("RETURN", "YIELD")):
                return False
            if instruction.opcode in dis.hasjrel:
                work.append(position[instruction.argval])
            if instruction.opname not in (*_ALWAYS_JUMP, "RAISE_VARARGS", "RERAISE"):
                work.append(index + 1)
        return True

    index = max(index for offset, index in position.items() if offset <= frame.f_lasti)
    index += code[index].opname == "COMPARE_OP"  # From Python 3.13, it takes the truth itself.
    while code[index].opname in _PASSED_OVER or code[index].opname.startswith("CALL"):
        index += 1
    test = code[index]
    if not (test.opname.startswith("POP_JUMP") and test.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumping, staying = always_raises(position[test.argval]), always_raises(index + 1)
    return None if jumping == staying else test.opname.endswith("TRUE") == staying


def _tested(compute: Callable[..., Tensor | None]) -> Callable[..., Any]:
    """A handler for a function that gives Python the truth that ``compute`` gives as a tensor."""

    def handler(function: Any, *args: Any, **kwargs: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name == "__torch_function__":
            frame = frame.f_back
        truth = compute(*args, **kwargs)
        if truth is None or truth.dtype != torch.bool or truth.numel() != 1 or is_known(truth):
            return function(*args, **kwargs)
        if (usual := _truth_that_does_not_raise(frame)) is None:
            return function(*args, **kwargs)
        assume(truth == usual, _FAILED_CHECK)
        return usual

    return handler


def _assertion(function: Any, condition: Any, *args: Any, **kwargs: Any) -> None:
    if is_known(condition):
        return function(condition, *args, **kwargs)
    return assume(condition.bool(), _FAILED_CHECK)


def _nonzero(function: Any, input: Tensor, **kwargs: Any) -> Any:
    """``(labels >= 0).nonzero()`` finds the examples that have a label, which is usually all."""
    node = current_recorder().node(input)
    if is_known(input) or node.target is not aten.ge.Scalar or node.args[1] != 0:
        return function(input, **kwargs)
    if value(node.all_input_nodes[0]).is_floating_point():
        return function(input, **kwargs)
    assume(
        input,
        "Some labels are negative, so the shape of the result of nonzero depends on tensor "
        "values, but a compiled model has static shapes. Use the loss's ignore_index instead.",
    )
    return function(torch.ones(input.shape), **kwargs)


HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.item), _tested(lambda x: x)),
    **dict.fromkeys(
        (torch.equal, Tensor.equal),
        _tested(
            lambda input, other: (input == other).all() if input.shape == other.shape else None
        ),
    ),
    **dict.fromkeys(
        (torch.allclose, Tensor.allclose),
        _tested(lambda *args, **kwargs: torch.isclose(*args, **kwargs).all()),
    ),
    **dict.fromkeys(ASSERTIONS, _assertion),
    **dict.fromkeys((torch.nonzero, Tensor.nonzero), _nonzero),
}
