"""Module: a class whose ``build`` method is a graph's function."""

from typing import Any


class Module:
    """``Ir.create_graph`` takes an instance, which can keep the inputs that ``build`` adds."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define a `build` method.")
