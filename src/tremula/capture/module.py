"""Captures an ``nn.Module``."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tremula._torch.modules import (
    NORMALISATIONS,
    mark_as_parameter,
    state_tables,
    without_compilers,
)
from tremula._torch.tracing import is_fake
from tremula.capture.backward_hooks import recording_backward_hooks
from tremula.capture.function import capture
from tremula.capture.ipu_semantics import ipu_semantics
from tremula.errors import CaptureError, user_source
from tremula.graph import tensors_in
from tremula.plan import Grouping
from tremula.program import Program


def capture_module(
    module: nn.Module | None,
    call: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    *,
    training: bool,
    groups: Mapping[str, Grouping] = {},
    replicas: int = 1,
) -> Program:
    """Capture ``call(inputs)``, with the module's parameters and buffers as state.

    The module is left as it was. The code means what it would on an IPU: see ``ipu_semantics``.
    """
    module = nn.Module() if module is None else module
    state: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    names = {id(tensor): name for name, tensor in state.items()}
    for name, tensor in state.items():
        if nn.parameter.is_lazy(tensor):
            raise CaptureError(
                f"{name} belongs to a lazy module and has no shape yet. Call the model once on "
                "the CPU before compiling it.",
                user_source(),
            )

    @contextlib.contextmanager
    def setting(fakes: dict[str, Tensor]) -> Iterator[None]:
        for name, tensor in state.items():
            if isinstance(tensor, nn.Parameter):
                mark_as_parameter(fakes[name])
        with (
            _substituted(module, {key: fakes[name] for key, name in names.items()}),
            recording_backward_hooks(module) if training else contextlib.nullcontext(),
            without_compilers(),
            ipu_semantics(training),
        ):
            yield

    program = capture(
        lambda _, fake_inputs: call(fake_inputs),
        state,
        inputs,
        trainable={name for name, weight in module.named_parameters() if weight.requires_grad},
        training=training,
        groups=groups,
        replicas=replicas,
        retype=lambda dtype: torch.float32 if dtype == torch.float64 else dtype,
        setting=setting,
    )
    statistics = frozenset(
        names[id(buffer)]
        for layer in module.modules()
        if isinstance(layer, NORMALISATIONS)
        for buffer in layer.buffers(recurse=False)
    )
    return replace(program, statistics=statistics & set(program.written))


@contextlib.contextmanager
def _substituted(module: nn.Module, fakes: Mapping[int, Tensor]) -> Iterator[None]:
    """Put fake tensors in place of the real ones, and check that they stay there."""
    tables: list[tuple[str, str, dict[str, Any], dict[str, Any]]] = [
        (kind, f"{path}." if path else "", table, dict(table.items()))
        for path, layer in module.named_modules()
        for kind, table in state_tables(layer).items()
    ]
    attributes = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
    try:
        for _, _, table, originals in tables:
            _fill(table, {name: fakes.get(id(t)) for name, t in originals.items()})
        for current, originals in attributes:  # Such as a weight that is also kept in a list.
            current.update({name: _swap(item, fakes) for name, item in originals.items()})
        yield
        for kind, prefix, table, originals in tables:
            now = dict(table.items())
            for name, original in originals.items():
                if original is not None and now.get(name) is not fakes[id(original)]:
                    raise _rebinding(kind, prefix + name, removed=now.get(name) is None)
    finally:
        for _, _, table, originals in tables:
            _fill(table, originals)
        for current, originals in attributes:
            _forget_fakes(current, originals)


def _fill(table: Any, items: Mapping[str, Any]) -> None:
    if isinstance(table, dict):  # A scripted module's table has fixed names.
        table.clear()
    for name, item in items.items():
        table[name] = item


def _swap(item: Any, fakes: Mapping[int, Tensor]) -> Any:
    if type(item) in (list, tuple) and any(id(element) in fakes for element in item):
        return type(item)(fakes.get(id(element), element) for element in item)
    return fakes.get(id(item), item)


def _forget_fakes(attributes: dict[str, Any], originals: Mapping[str, Any]) -> None:
    """Undo what ``forward`` stored on a module, such as a cache, if it holds fake tensors."""
    for name, item in list(attributes.items()):
        if name == "_flat_weight_refs" or any(map(is_fake, tensors_in(item))):
            if name in originals:
                attributes[name] = originals[name]
            else:
                del attributes[name]


def _rebinding(kind: str, name: str, removed: bool) -> CaptureError:
    if removed:
        message = f"{kind} {name} is removed from the model when calling the forward method."
    else:
        message = (
            f"{kind} {name} is reassigned within the model when calling the forward method. "
            f"This is not supported. Consider using self.{name}.copy_(src) to copy data from a "
            "source tensor, where src is the name of the source tensor."
        )
    return CaptureError(message, user_source())
