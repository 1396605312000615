"""What every group of options shares: typed values, freezing and cloning."""

import copy
import numbers
from typing import Any, Self

from poptorch._errors import require


class Freezable:
    """Refuses changes once a model or a loader depends on it. Deep copies thaw."""

    _is_frozen = False

    def checkIsFrozen(self) -> None:
        if self._is_frozen:
            raise AttributeError(
                "Can't modify frozen Options: a model or a DataLoader already uses them. "
                "Change a copy made with clone()."
            )

    def _set_frozen(self, frozen: bool) -> None:
        vars(self)["_is_frozen"] = frozen
        for part in vars(self).values():
            if isinstance(part, Freezable):
                part._set_frozen(frozen)

    def _freeze(self) -> None:
        self._set_frozen(True)

    def _unfreeze(self) -> None:
        self._set_frozen(False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo), _is_frozen=False)
        return clone


class OptionsDict(Freezable):
    """Named values that read and write as attributes. Each keeps the type it began with."""

    _values: dict[str, Any]

    def __init__(self, **defaults: Any) -> None:
        self._values = defaults

    def set(self, **values: Any) -> None:
        self.checkIsFrozen()
        for name, value in values.items():
            require(
                name in self._values,
                f"Invalid option {name}, valid options are {list(self._values)}",
            )
            expected = type(self._values[name])
            if expected is int and isinstance(value, numbers.Integral):
                value = int(value)
            require(
                isinstance(value, expected),
                f"Unexpected type {type(value)} for option {name}. Expected {expected}",
            )
            self._values[name] = value

    def createOrSet(self, **values: Any) -> None:
        self.checkIsFrozen()
        for name, value in values.items():
            self._values.setdefault(name, value)
        self.set(**values)

    def exists(self, option: str) -> bool:
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        self.checkIsFrozen()
        self._values.pop(option, None)

    def toDict(self) -> dict[str, Any]:
        return dict(self._values)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_values"][name]
        except KeyError:
            raise AttributeError(f"Invalid attribute {name}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self.checkIsFrozen()
        if not name.startswith("_"):
            self.set(**{name: value})
        elif "_values" not in vars(self) or hasattr(self, name):
            super().__setattr__(name, value)
        else:
            raise AttributeError(
                f"Invalid private attribute {name}. Valid attributes: {list(vars(self))}"
            )

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def __repr__(self) -> str:
        return describe(self, self._values)


def describe(owner: object, values: dict[str, Any]) -> str:
    fields = ", ".join(f"{name}={value!r}" for name, value in values.items())
    return f"{type(owner).__name__}({fields})"


def require_type(value: object, kind: type, what: str) -> None:
    require(isinstance(value, kind), f"{what} must be of type {kind.__name__}, not {value!r}.")
