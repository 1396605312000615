"""Instructions that each do the work of several, and so pass over a tile fewer times."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tremula.kernels.elementwise.terms import Term

SCALAR, NARROW, WIDE = range(3)
"""One value in all, one for each row, or one for each element."""
_COMMUTING = ("add", "multiply")


class Instruction(NamedTuple):
    name: str
    sources: tuple[int, ...]
    """Earlier instructions, by number."""
    width: int
    detail: Hashable = None


def _table() -> dict[str, Term]:
    """Capitals stand for what is the same along a row. The first pattern that fits is taken.

    An instruction's sources are its variables in the alphabet's order, with the capitals last.
    """
    w, x, y, z, A, B, C, D = (Term("variable", detail=letter) for letter in "wxyzABCD")
    scaled = Term("multiply", y, B, detail="worth repeating")
    ratio = y / (Term("sqrt", z) * A + B)
    return {
        "adam_with_decay": x + (ratio + x * D) * C,
        "adam": x + ratio * C,
        "average_square": x * A + scaled * scaled * C,
        "average": x * A + scaled * C,
        "descend": x + y * A * B,
        "scale_multiply_add": x * A * y + z,
        "add_products": w * x + y * z,
        "scale_add": x * A + y,
        "multiply_add": x * y + z,
        "gelu": x * Term("normal_cdf", x),
        "gelu_backward": y * Term("gelu_slope", x),
        "project": (x + (y * A + B)) * C,
        "standardise": (x - A) * B,
        "scale_multiply": x * A * y,
        "scale": x * A,
        "dropout_mask": (x < A) / B,
        "row_dot": Term("row_sum", x * y),
        "accumulate_products": Term("accumulate", x * y),
    }


_BY_ROOT: dict[str, list[tuple[str, Term]]] = defaultdict(list)
for _name, _pattern in _table().items():
    _BY_ROOT[_pattern.name].append((_name, _pattern))


def needed(code: Sequence[Instruction]) -> list[int]:
    """The instructions that contribute to an output."""
    found = set()
    for number in reversed(range(len(code))):
        if number in found or code[number].name.startswith(("store", "accumulate")):
            found |= {number, *code[number].sources}
    return sorted(found)


def contract(code: list[Instruction]) -> None:
    """Replace instructions by the patterns that end in them. The rest of each is left unneeded."""
    live = needed(code)
    uses = Counter(source for number in live for source in code[number].sources)

    def fits(
        patterns: Sequence[Term], numbers: Sequence[int], bound: dict[str, int]
    ) -> Iterator[dict[str, int]]:
        if not patterns:
            yield bound
            return
        pattern, number, found = patterns[0], numbers[0], code[numbers[0]]
        if pattern.name == "variable":
            allowed = pattern.detail.islower() or found.width == SCALAR or found.name == "spread"
            if allowed and bound.get(pattern.detail, number) == number:
                yield from fits(patterns[1:], numbers[1:], bound | {pattern.detail: number})
        elif pattern.name == found.name and (uses[number] == 1 or pattern.detail or number == root):
            for sources in (found.sources, found.sources[::-1])[: 1 + (found.name in _COMMUTING)]:
                yield from fits([*pattern.operands, *patterns[1:]], [*sources, *numbers[1:]], bound)

    for root in reversed(live):
        for name, pattern in _BY_ROOT.get(code[root].name, ()):
            if bound := next(fits([pattern], [root], {}), None):
                sources = tuple(bound[letter] for letter in sorted(bound, key=str.swapcase))
                code[root] = code[root]._replace(name=name, sources=sources)
                break
