"""``custom_op``: where the SDK loads C++, Tremula looks up a PyTorch function."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from poptorch._errors import create_error, sdk_errors
from poptorch._ops import context
from poptorch._ops.shipped import SHIPPED
from poptorch._options.base import require_type

Function = Callable[..., Any]
_registered: dict[tuple[str, str, int | None], Function] = {}


def registerCustomOp(
    name: str, domain: str, domain_version: int | None = None
) -> Callable[[Function], Function]:
    """A decorator that makes a PyTorch function stand for a custom operator.

    The function takes the inputs by position and the attributes by name, and returns a tensor
    or a sequence of them. Autograd differentiates it. Without a version, it serves them all.
    It replaces an earlier or a shipped function of the same name.
    """
    require_type(name, str, "name")
    require_type(domain, str, "domain")
    if domain_version is not None:
        require_type(domain_version, int, "domain_version")

    def register(function: Function) -> Function:
        if not callable(function):
            raise create_error(f"A custom operator must be a function, not {type(function)}.")
        _registered[domain, name, domain_version] = function
        return function

    return register


def _check_attributes(attributes: Mapping[Any, Any]) -> None:
    for key, value in attributes.items():
        if not isinstance(key, str):
            raise ValueError("All attribute keys must be strings.")
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, float | int | str) for item in items):
            raise ValueError(
                "Attribute values must be floats, ints, strings or a list/tuple of float, ints "
                f"of strings. {key} is {value!r}."
            )
        if not all(isinstance(item, type(items[0])) for item in items):
            raise ValueError("The types in a list/tuple attribute must all be the same.")
        for text in (key, *items):
            if isinstance(text, str) and not text.isascii():
                raise ValueError(f"{text} contains non-ASCII characters.")


def _unregistered(name: str, domain: str, version: int, inputs: int) -> str:
    arguments = "".join(f"x{index}, " for index in range(inputs))
    return (
        f"The custom operator {name!r} (domain {domain!r}, version {version}) has no PyTorch "
        "function, and Poplar's C++ cannot run here. Before the model compiles, write:\n\n"
        f"    @poptorch.registerCustomOp({name!r}, {domain!r})\n"
        f"    def implementation({arguments}**attributes):\n"
        "        return ...  # The outputs, computed with PyTorch.\n"
    )


def _check_signature(
    label: str, function: Function, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> None:
    try:
        inspect.signature(function).bind(*inputs, **attributes)
    except ValueError:  # Built-in functions have no signature.
        pass
    except TypeError as error:
        raise create_error(
            f"{label} was given {len(inputs)} inputs and the attributes {list(attributes)}, "
            f"which its function does not take: {error}."
        ) from None


@sdk_errors()
def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Iterable[Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """Call the function that is registered, or shipped, for an operator.

    In a compiled model, the results take the shapes and types of ``example_outputs``.
    """
    attributes, examples, inputs = dict(attributes or {}), list(example_outputs), list(inputs)
    _check_attributes(attributes)
    function = (
        _registered.get((domain, name, domain_version))
        or _registered.get((domain, name, None))
        or SHIPPED.get((domain, name))
    )
    if function is None:
        raise create_error(_unregistered(name, domain, domain_version, len(inputs)))
    label = f"The custom operator {name!r}"
    _check_signature(label, function, inputs, attributes)
    returned = function(*inputs, **attributes)
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    for result in results:
        context.require_tensor(result, f"{label} must return tensors")
    if context.current() is None:
        return results
    if [x.numel() for x in results] != [x.numel() for x in examples]:
        raise create_error(
            f"{label} returned shapes {[list(x.shape) for x in results]}, but its "
            f"example_outputs have {[list(x.shape) for x in examples]}. Make them agree."
        )
    return [x.reshape(like.shape).to(like.dtype) for x, like in zip(results, examples, strict=True)]
