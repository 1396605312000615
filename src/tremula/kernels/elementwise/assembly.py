"""Writes a group as a program for the interpreter. native/program.h describes the result."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from tremula.graph import value
from tremula.kernels.elementwise import walks
from tremula.kernels.elementwise.groups import Group
from tremula.kernels.elementwise.passes import Block, Pass
from tremula.kernels.elementwise.steps import Step
from tremula.kernels.elementwise.storage import dense_form
from tremula.kernels.elementwise.terms import Term, rounded
from tremula.kernels.elementwise.walks import Walk
from tremula.kernels.library import SOURCES

_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int32, torch.int64, None)
_SCALAR, _NARROW, _WIDE = range(3)
_REDUCTIONS = ("row_sum", "row_dot", "row_largest")


@functools.cache
def _codes() -> dict[str, int]:
    names = re.findall(
        r"enum class Code : long \{(.*?)\}", (SOURCES / "program.h").read_text(), re.S
    )
    return {name: code for code, name in enumerate(re.findall(r"\w+", names[0]))}


class _Operand(NamedTuple):
    node: fx.Node | None
    is_output: bool
    offset: int
    walk: Walk
    divisor: int = 0


class _Instruction(NamedTuple):
    name: str
    sources: tuple[int, ...]
    """Earlier instructions, by number."""
    width: int
    detail: _Operand | int | None = None


class _Assembler:
    def __init__(self, group: Group, outputs: Sequence[fx.Node]) -> None:
        self._group, self._outputs = group, outputs
        self.code: list[_Instruction] = []
        self._numbers: dict[_Instruction, int] = {}
        self._values: dict[fx.Node | None, int] = {}
        for step in sorted(group.steps, key=lambda step: step.node):
            self._translate(step, group.steps[step])

    def _emit(self, *fields: object) -> int:
        instruction = _Instruction(*fields)  # type: ignore[arg-type]
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self.code)
            self.code.append(instruction)
        return self._numbers[instruction]

    def _width(self, walk: Walk) -> int:
        if walks.extent(walk) == 1:
            return _SCALAR
        return _NARROW if self._group.row and walk[-1][1] == 0 else _WIDE

    def _widened(self, source: int, width: int) -> int:
        if width == _WIDE and self.code[source].width == _NARROW:
            return self._emit("spread", (source,), _WIDE)
        return source

    def _compute(self, name: str, sources: Sequence[int]) -> int:
        widest = max(_NARROW if self._group.row else _WIDE, *(self.code[x].width for x in sources))
        width = _WIDE if name in _REDUCTIONS else widest
        sources = tuple(self._widened(x, width) for x in sources)
        return self._emit(name, sources, _NARROW if name in _REDUCTIONS else width)

    def _translate(self, step: Step, place: Walk) -> None:
        def placed(walk: Walk) -> Walk:
            composed = walks.compose(place, walk)
            assert composed is not None
            return composed

        @functools.cache
        def evaluate(term: Term) -> int:
            if term.name == "constant":
                return self._emit("constant", (), _SCALAR, term.detail)
            if term.name != "read":
                return self._compute(term.name, [evaluate(x) for x in term.operands])
            owner, offset, walk = step.reads[term.detail]
            if owner in self._values:
                return self._values[owner]
            operand = _Operand(owner, False, offset, placed(walk))
            return self._emit("load", (), self._width(operand.walk), operand)

        for node, walk, term, divisor in step.writes:
            operand = _Operand(node, True, 0, placed(walk))
            if self._group.values[node] is None:
                source = self._widened(evaluate(term), _WIDE)
                self._emit("accumulate", (source,), _WIDE, operand._replace(divisor=divisor or 1))
                continue
            repeats = walks.extent(operand.walk) < self._group.size
            if divisor:
                total = Term("row_sum", term) / divisor if repeats else term
                term = rounded(total, value(node).dtype)
            self._values[node] = source = evaluate(term)
            if node in self._outputs:
                if self.code[source].name == rounded(Term(""), value(node).dtype).name:
                    source = self.code[source].sources[0]  # Storing rounds.
                width = _NARROW if repeats else _WIDE
                self._emit("store", (self._widened(source, width),), width, operand)


def _live(code: Sequence[_Instruction]) -> list[int]:
    needed = set()
    for number in reversed(range(len(code))):
        if number in needed or code[number].name in ("store", "accumulate"):
            needed |= {number, *code[number].sources}
    return sorted(needed)


def _contract(code: list[_Instruction]) -> None:
    """Let sums compute the products that nothing else uses."""
    uses = Counter(source for number in _live(code) for source in code[number].sources)
    for number, (name, sources, width, _) in enumerate(code):
        if name not in ("add", "row_sum"):
            continue
        products = [x for x in sources if code[x].name == "multiply" and uses[x] == 1]
        if products:
            factors = [factor for x in products for factor in code[x].sources]
            rest = [x for x in sources if x not in products]
            name = "row_dot" if name == "row_sum" else "multiply_add" if rest else "add_products"
            code[number] = _Instruction(name, (*factors, *rest), width)


def _periods(group: Group, operands: Sequence[_Operand]) -> list[int]:
    """Of the loops, from the outermost."""
    periods = sorted({1, group.row or 1, *group.periods} - {group.size}, reverse=True)
    if group.row:
        return periods
    moving = [x for x in operands if walks.extent(x.walk) == group.size and x.node]
    strides = [(walks.strides_at(x.walk, periods), 1 + x.is_output) for x in moving]

    def adjacent(period: int) -> tuple[int, int]:
        """Operands that are transposed need their own contiguous loop second from the inside."""
        at = periods.index(period)
        return sum(weight for each, weight in strides if each[at] == 1), -period

    return sorted(periods, key=adjacent)


def _block(node: fx.Node) -> Block:
    shape, strides, _ = dense_form(value(node))
    return Block(shape, strides, str(value(node).dtype).removeprefix("torch."))


def assemble(group: Group, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Pass:
    code = _Assembler(group, outputs).code
    _contract(code)
    live = _live(code)
    scalars = [number for number in live if code[number].width == _SCALAR]
    live = scalars + [number for number in live if code[number].width != _SCALAR]
    accesses = {n: x for n in live if isinstance(x := code[n].detail, _Operand)}
    last_use = {source: number for number in live for source in code[number].sources}
    operands = {number: position for position, number in enumerate(accesses)}
    # An instruction puts its result straight into the first output that stores it as it is.
    homes = {
        code[number].sources[0]: number
        for number, operand in reversed(accesses.items())
        if code[number].name == "store"
        and value(operand.node).dtype == torch.float32  # type: ignore[arg-type]
        and code[code[number].sources[0]].name not in ("load", "constant", "spread", *_REDUCTIONS)
        and code[code[number].sources[0]].width == code[number].width == _WIDE
    }

    registers: dict[int, int] = {}
    free: list[int] = []
    count, instructions = 0, []
    for number in live:
        name, sources, width, detail = code[number]
        dying = [registers[x] for x in {*sources} if last_use[x] == number and x not in scalars]
        overlaps = name != "spread" and name not in _REDUCTIONS
        free += dying if overlaps else []
        if number in last_use:
            registers[number] = free.pop() if free else count
            count = max(count, registers[number] + 1)
        free += [] if overlaps else dying
        extra = detail if name == "constant" else operands.get(homes.get(number, number), -1)
        padded = [*(registers[x] for x in sources), 0, 0, 0, 0][:4]
        instructions += [_codes()[name], width == _NARROW, registers.get(number, 0), *padded, extra]

    periods = _periods(group, list(accesses.values()))
    bounds = sorted([*periods, group.size])
    sizes = [bounds[bounds.index(period) + 1] // period for period in periods]
    words = [len(sizes), len(accesses), len(live), len(scalars), count, bool(group.row), *sizes]
    for node, is_output, offset, walk, divisor in accesses.values():
        pointer = len(inputs) + outputs.index(node) if is_output else node and inputs.index(node)  # type: ignore[arg-type]
        words += [pointer or 0, _TYPES.index(node and value(node).dtype), offset, divisor]
        words += walks.strides_at(walk, periods)

    reusable = []
    for number, output in accesses.items():
        if code[number].name == "store":
            source = code[number].sources[0]
            written = source if homes.get(source) == number else number
            for position, node in enumerate(inputs):
                loads = {n: x for n, x in accesses.items() if x.node is node}
                alike = value(node).dtype == value(output.node).dtype  # type: ignore[arg-type]
                alike &= value(node).numel() == walks.extent(output.walk)
                if alike and all(
                    (x.offset, x.walk) == (0, output.walk) and last_use[n] <= written
                    for n, x in loads.items()
                ):
                    reusable.append((outputs.index(output.node), position))  # type: ignore[arg-type]
    return Pass(
        tuple(map(_block, inputs)),
        tuple(map(_block, outputs)),
        tuple(map(int, (*words, *instructions))),  # type: ignore[arg-type]
        tuple(reusable),
    )
