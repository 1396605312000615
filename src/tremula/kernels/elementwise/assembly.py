"""Writes a group as a program for the interpreter. native/program.h describes the result."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from tremula.graph import value
from tremula.kernels.elementwise import walks
from tremula.kernels.elementwise.groups import Group
from tremula.kernels.elementwise.passes import Block, Pass
from tremula.kernels.elementwise.patterns import NARROW, SCALAR, WIDE, Instruction, contract, needed
from tremula.kernels.elementwise.steps import Step
from tremula.kernels.elementwise.storage import dense_form
from tremula.kernels.elementwise.terms import Term, rounded
from tremula.kernels.elementwise.walks import Walk
from tremula.kernels.sources import SOURCES

_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int32, torch.int64, None)
_MOST_SOURCES = 7
_SHORTEST_ROW = 8
_REDUCTIONS = ("row_sum", "row_dot", "row_largest")
_MOVES = ("spread", "turn")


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


class _Assembler:
    def __init__(self, group: Group, outputs: Sequence[fx.Node]) -> None:
        self._group, self._outputs = group, outputs
        self.code: list[Instruction] = []
        self._numbers: dict[Instruction, int] = {}
        self._values: dict[fx.Node | None, int] = {}
        for step in sorted(group.steps, key=lambda step: step.node):
            self._translate(step, group.steps[step])

    def _emit(self, *fields: object) -> int:
        instruction = Instruction(*fields)  # type: ignore[arg-type]
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self.code)
            self.code.append(instruction)
        return self._numbers[instruction]

    def _width(self, walk: Walk) -> int:
        if walks.extent(walk) == 1:
            return SCALAR
        return NARROW if self._group.row and walk[-1][1] == 0 else WIDE

    def _widened(self, source: int, width: int) -> int:
        if width == WIDE and self.code[source].width == NARROW:
            return self._emit("spread", (source,), WIDE)
        return source

    def _compute(self, name: str, sources: Sequence[int]) -> int:
        widest = max(NARROW if self._group.row else WIDE, *(self.code[x].width for x in sources))
        width = WIDE if name in (*_REDUCTIONS, "turn") else widest
        sources = tuple(self._widened(x, width) for x in sources)
        return self._emit(name, sources, NARROW if name in _REDUCTIONS else width)

    def _translate(self, step: Step, place: Walk) -> None:
        def placed(walk: Walk) -> Walk:
            composed = walks.compose(place, walk)
            assert composed is not None
            return composed

        @functools.cache
        def evaluate(term: Term) -> int:
            if term.name == "constant":
                return self._emit("constant", (), SCALAR, term.detail)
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
                source = self._widened(evaluate(term), WIDE)
                self._emit("accumulate", (source,), WIDE, operand._replace(divisor=divisor or 1))
                continue
            repeats = walks.extent(operand.walk) < self._group.size
            if divisor:
                total = Term("row_sum", term) / divisor if repeats else term
                term = rounded(total, value(node).dtype)
            self._values[node] = source = evaluate(term)
            if node in self._outputs:
                if self.code[source].name == rounded(Term(""), value(node).dtype).name:
                    source = self.code[source].sources[0]  # Storing rounds.
                width = NARROW if repeats else WIDE
                self._emit("store", (self._widened(source, width),), width, operand)


class _Listing:
    """The instructions that are needed, in the order in which they run."""

    def __init__(self, code: Sequence[Instruction]) -> None:
        self._code, live = code, needed(code)
        self.scalars = [number for number in live if code[number].width == SCALAR]
        self.order = self.scalars + [number for number in live if code[number].width != SCALAR]
        self.accesses = {n: x for n in self.order if isinstance(x := code[n].detail, _Operand)}
        self._last_use = {x: number for number in self.order for x in code[number].sources}
        self._stores = {
            number: operand.node
            for number, operand in self.accesses.items()
            if code[number].name == "store" and operand.node
        }
        # An instruction computes straight into the first output that stores its result as it is.
        self._homes: dict[int, int] = {}
        for number, node in self._stores.items():
            (source,) = code[number].sources
            computed = code[source].width == WIDE and code[source].name not in ("load", *_MOVES)
            if computed and value(node).dtype == torch.float32:
                self._homes.setdefault(source, number)

    def instructions(self) -> tuple[list[int], int]:
        """Their words, and the number of registers."""
        operands = {number: position for position, number in enumerate(self.accesses)}
        registers: dict[int, int] = {}
        free: list[int] = []
        words: list[int] = []
        count = 0
        for number in self.order:
            name, sources, width, detail = self._code[number]
            last = sorted({x for x in sources if self._last_use[x] == number} - {*self.scalars})
            dying = [registers[x] for x in last]
            overlaps = name not in (*_MOVES, *_REDUCTIONS)
            free += dying if overlaps else []
            if number in self._last_use:
                registers[number] = free.pop() if free else count
                count = max(count, registers[number] + 1)
            free += [] if overlaps else dying
            if not isinstance(detail, int):
                detail = operands.get(self._homes.get(number, number), -1)
            words += [_codes()[name], int(width == NARROW), registers.get(number, 0)]
            words += [*(registers[x] for x in sources), *[0] * (_MOST_SOURCES - len(sources))]
            words.append(detail)
        return words, count

    def overwrites(self, inputs: Sequence[fx.Node]) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Each output, with each input that a tile is done with by the time that it writes."""
        loads: dict[fx.Node | None, list[int]] = defaultdict(list)
        for number, operand in self.accesses.items():
            loads[operand.node].append(number)
        for number, output in self._stores.items():
            (source,), walk = self._code[number].sources, self.accesses[number].walk
            written = source if self._homes.get(source) == number else number
            for node in inputs:
                x = value(node)
                if (x.dtype, x.numel()) == (value(output).dtype, walks.extent(walk)) and all(
                    self.accesses[load].walk == walk and self._last_use[load] <= written
                    for load in loads[node]
                ):
                    yield output, node


def _loops(group: Group, operands: Sequence[_Operand]) -> dict[int, int]:
    """The size of each loop by its period, from the outermost."""
    bounds = sorted({1, group.row or 1, *group.periods, group.size}, reverse=True)
    sizes = {inner: outer // inner for outer, inner in itertools.pairwise(bounds)}
    if group.row:
        return sizes
    whole = [x for x in operands if x.node and walks.extent(x.walk) == group.size]

    def merit(period: int) -> tuple[bool, int, int]:
        """A transposed operand's own innermost loop comes second."""
        contiguous = (x for x in whole if walks.strides_at(x.walk, [period]) == [1])
        return sizes[period] >= _SHORTEST_ROW, sum(1 + x.is_output for x in contiguous), -period

    return {period: sizes[period] for period in sorted(sizes, key=merit)}


def _block(node: fx.Node) -> Block:
    shape, strides, _ = dense_form(value(node))
    return Block(shape, strides, str(value(node).dtype).removeprefix("torch."))


def assemble(group: Group, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Pass:
    code = _Assembler(group, outputs).code
    contract(code)
    listing = _Listing(code)
    loops = _loops(group, list(listing.accesses.values()))
    instructions, registers = listing.instructions()
    counts = (len(listing.accesses), len(listing.order), len(listing.scalars), registers)
    words = [len(loops), *counts, int(bool(group.row)), *loops.values()]
    pointers = {node: position for position, node in enumerate([*inputs, *outputs])}
    for node, _, offset, walk, divisor in listing.accesses.values():
        pointer, kind = (pointers[node], value(node).dtype) if node else (0, None)
        words += [pointer, _TYPES.index(kind), offset, divisor, *walks.strides_at(walk, [*loops])]
    reusable = [
        (outputs.index(output), pointers[node]) for output, node in listing.overwrites(inputs)
    ]
    blocks = (tuple(map(_block, nodes)) for nodes in (inputs, outputs))
    return Pass(next(blocks), next(blocks), (*words, *instructions), reusable)
