"""Notices draws from NumPy's and Python's generators, which a graph would hold as constants."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tremula._torch.modules import replaced
from tremula.capture.scope import is_capturing
from tremula.errors import user_source

Report = Callable[[str, str | None], None]
"""Takes the name of what was drawn from, and the user's line if it is known."""
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_NO_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state")


@contextlib.contextmanager
def watching_host_randomness(report: Report, objects: Iterable[Any] = ()) -> Iterator[None]:
    """Reports the first draw, at the end. Generators among ``objects`` are watched too."""
    draws: list[tuple[str, str | None]] = []

    def noting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def draw(*args: Any, **kwargs: Any) -> Any:
            if is_capturing():
                draws.append((name, user_source()))
            return function(*args, **kwargs)

        return draw

    # Wrappers find the line. States also show the draws that go round them, under other names.
    states: dict[str, Callable[[], Any]]
    states = {"random": random.getstate, "numpy.random": np.random.get_state}
    for generator in objects:
        if isinstance(generator, _GENERATORS) and not isinstance(generator, random.SystemRandom):
            states[f"the random generator {generator!r}"] = functools.partial(
                pickle.dumps, generator
            )
    before = {name: pickle.dumps(read()) for name, read in states.items()}
    with contextlib.ExitStack() as stack:
        for module in (random, np.random):
            wrappers = {
                name: noting(f"{module.__name__}.{name}", function)
                for name, function in vars(module).items()
                if isinstance(getattr(function, "__self__", None), _GENERATORS)
                and name not in _NO_DRAWS
            }
            stack.enter_context(replaced(module, wrappers))
        fresh = noting("numpy.random.default_rng", seeded := np.random.default_rng)
        choose = {"default_rng": lambda seed=None: (fresh if seed is None else seeded)(seed)}
        stack.enter_context(replaced(np.random, choose))
        yield
    draws += [(name, None) for name, read in states.items() if pickle.dumps(read()) != before[name]]
    if draws:
        report(*draws[0])
