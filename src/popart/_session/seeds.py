"""PopART's seed, as a place in the engine's stream of random numbers.

A program may read the seed at any time and set it again later, to repeat what followed. So a
seed picks a value of the engine's counter, by a map that can be undone. The map scatters seeds,
or the stream of seed 2 would be that of seed 1 a micro-batch later.
"""

import operator
from collections.abc import Sequence

import torch

from popart._errors import popart_runtime_error
from tremula.program import Program

State = tuple[int, int]

_PLACES = 2**62
_SCATTER = 0x278DDE6E5FD29F05  # Odd, and near the golden section of _PLACES.
_WORD, _WORDS = 2**32, 4


def draws(program: Program) -> bool:
    tags = (getattr(node.target, "tags", ()) for node in program.graph.nodes)
    return any(torch.Tag.nondeterministic_seeded in found for found in tags)


def state_of(seed: int) -> State:
    if not 0 <= operator.index(seed) < 2**64:
        raise popart_runtime_error(f"A random seed must be from 0 to 2**64 - 1, not {seed}.")
    stream, place = divmod(int(seed), _PLACES)
    return stream, place * _SCATTER % _PLACES


def seed_of(state: State) -> int:
    stream, counter = state
    return stream % 4 * _PLACES + counter * pow(_SCATTER, -1, _PLACES) % _PLACES


def to_words(state: State) -> list[int]:
    return [word for number in state for word in divmod(number, _WORD)]


def from_words(words: Sequence[int]) -> State:
    if len(words) != _WORDS:
        raise popart_runtime_error(
            f"Devicex::setRngStateValue received rngState of size {len(words)}; was expecting "
            f"size {_WORDS}"
        )
    a, b, c, d = map(operator.index, words)
    if min(a, b, c, d) < 0 or max(a, b, d) >= _WORD or c * _WORD > _PLACES:
        raise popart_runtime_error(f"{list(words)} is not a state that getRNGState() returned.")
    return a * _WORD + b, c * _WORD + d
