"""ModelProto -> Program."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor

from tremula.capture import capture, gradient_of, source
from tremula.onnx import _schemas as schemas
from tremula.onnx._checks import check_memory, check_model
from tremula.onnx._dialect import Dialect
from tremula.onnx._errors import ModelError
from tremula.onnx._inputs import bind_inputs
from tremula.onnx._lowering import Lowering
from tremula.onnx._node import Node, Value, constant_of
from tremula.onnx._operators.elementwise import where
from tremula.onnx._packed import unpacked
from tremula.onnx._rewrites import live_steps, rewrite
from tremula.onnx._step import Step, blaming
from tremula.onnx._structure import describe, initializers
from tremula.ops import mark_loss
from tremula.program import Program

Taps = Mapping[str, Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Graph:
    """A model with static shapes, as a straight line of torch calls."""

    inputs: Mapping[str, Value]
    outputs: Sequence[Any]
    """A Value for each requested tensor; a list for a sequence; None for an empty optional."""
    state: Mapping[str, Tensor]
    """The initial values of the initializers that are state."""
    named: Mapping[str, Any]
    """The Value of every input, state, output and kept tensor."""
    steps: Sequence[Step]
    dialect: Dialect
    training: bool

    def run(
        self, state: Mapping[str, Tensor], inputs: Sequence[Tensor], taps: Taps | None = None
    ) -> list[Tensor]:
        """Computes the outputs, eagerly or under capture. Sequences come flattened.

        ``taps`` replaces named tensors by a function of them, for all their readers.
        """
        tapped: dict[Value, list[Callable[[Tensor], Tensor]]] = {}
        for name, tap in (taps or {}).items():
            tapped.setdefault(self.named[name], []).append(tap)
        tensors: dict[Value, Tensor] = {}

        def store(value: Value, tensor: Tensor) -> None:
            for tap in tapped.get(value, ()):
                tensor = tap(tensor)
            tensors[value] = tensor

        def read(value: Value) -> Tensor:
            if value not in tensors:
                store(value, value.tensor)
            return tensors[value]

        for value, tensor in zip(self.inputs.values(), inputs, strict=True):
            store(value, tensor)
        for name in self.state:
            store(self.named[name], state[name])
        for step in self.steps:
            with blaming(step.node.__str__), source(_label(step)), self.dialect.around(step.node):
                for value, tensor in zip(step.outputs, step.run(read), strict=True):
                    store(value, tensor)
        for value in tapped:  # A constant meets its tap when it is first read.
            read(value)
        return [read(value) for value in flatten(self.outputs)]

    def capture(
        self,
        loss: str | None = None,
        trainable: Collection[str] = (),
        taps: Taps | None = None,
        gradients: Sequence[str] = (),
        **options: Any,
    ) -> Program:
        """The Program. ``options`` go to ``tremula.capture.capture``.

        ``loss``, ``taps`` and ``gradients`` use the names in ``named``. The gradients of the
        tensors in ``gradients`` are returned after the outputs.
        """
        hooks = dict(taps or {})
        found_gradients: dict[str, Tensor] = {}

        def after(name: str, action: Callable[[Tensor], Tensor]) -> None:
            before = hooks.get(name, lambda tensor: tensor)
            hooks[name] = lambda tensor: action(before(tensor))

        def watch(name: str, tensor: Tensor) -> Tensor:
            found_gradients[name] = gradient_of(tensor)
            return tensor

        def function(state: dict[str, Tensor], inputs: list[Tensor]) -> list[Tensor]:
            return self.run(state, inputs, hooks) + [found_gradients[name] for name in gradients]

        for name in (*hooks, *gradients, *([] if loss is None else [loss])):
            if name not in self.named:
                raise ModelError(f"Tensor {name!r} was not kept. Name it in lower()'s keep.")
        for name in gradients:
            after(name, functools.partial(watch, name))
        if loss is not None:
            value = self.named[loss]
            if not isinstance(value, Value) or value.tensor.numel() != 1:
                found = f"has shape {list(value.shape)}" if isinstance(value, Value) else "is not"
                raise ModelError(f"The loss must be a tensor of one element, but {loss!r} {found}.")
            after(loss, mark_loss)
        check_memory(self.inputs, self.steps)
        examples = [value.tensor for value in self.inputs.values()]
        return capture(
            function,
            dict(self.state),
            examples,
            trainable=tuple(trainable),
            training=self.training,
            **options,
        )


def _label(step: Step) -> str:
    """Compilers quote a node's source in comments, so it holds only harmless characters."""
    return re.sub(r"[^\w .:/'-]", "?", describe(step.node.proto), flags=re.ASCII)[:200]


def flatten(values: Sequence[Any]) -> list[Value]:
    nested = (value if isinstance(value, list) else [value] for value in values)
    return [value for group in nested for value in group if value is not None]


def _after_effects(lowering: Lowering, roots: Sequence[Value]) -> Value:
    """The first root, made to depend on the effects that no root needs, so that they run."""
    result, live = roots[0], set(live_steps(lowering.steps, roots))
    for step in list(lowering.steps):
        kind = step.node.proto.domain, step.node.op_type
        if kind in lowering.dialect.effects and step not in live:
            last = max(step, lowering.producer(result) or step, key=lowering.steps.index)
            result = lowering.emit(_depend, last.node, result, step.outputs[0], folds=False)
    return result


def _depend(node: Node, x: Tensor, other: Tensor) -> Tensor:
    return where(node, (other.detach().float() == 0).any(), x, x)


def lower(
    model: onnx.ModelProto,
    inputs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    state: Collection[str] = (),
    keep: Collection[str] = (),
    constants: Mapping[str, Any] | None = None,
    training: bool = False,
    dialect: Dialect | None = None,
) -> Graph:
    """Binds shapes, folds constants and flattens control flow.

    ``inputs`` maps the Program's inputs, in order, to a shape, to anything with ``shape`` and
    ``dtype``, or to None for the declared shape. By default they are all the model's.
    ``outputs`` may name any tensor of the main graph; ``keep`` names more, to tap or to use
    as the loss. Initializers are frozen unless ``state`` names them. ``constants`` fixes
    the values of inputs or frozen initializers.
    """
    model, dialect = unpacked(model), dialect or Dialect()
    check_model(model, dialect)
    graph = model.graph
    outputs = [info.name for info in graph.output] if outputs is None else list(outputs)
    lowering = Lowering(
        schemas.opsets_of(model), schemas.functions_of(model.functions), dialect, training
    )
    stored = initializers(graph)
    for name in state:
        if name not in stored:
            raise ModelError(f"Only an initializer can be state, and {name!r} is not one.")
    variables, given = bind_inputs(graph, inputs, constants or {})
    initial = {}
    for name, proto in stored.items():
        if name in state:
            value = constant_of(proto)
            initial[name] = value.tensor
            given[name] = Value(value.tensor.to("meta"), value.narrow, name)
            lowering.state.add(given[name])
        elif name not in given:
            given[name] = constant_of(proto)
    lowering.scope.update(given)
    return lower_nodes(lowering, graph.node, variables, initial, outputs, keep)


def lower_nodes(
    lowering: Lowering,
    nodes: Iterable[onnx.NodeProto],
    variables: Mapping[str, Value],
    initial: Mapping[str, Tensor],
    outputs: Sequence[str],
    keep: Collection[str] = (),
) -> Graph:
    """``lower``, once the inputs and initializers are in the scope."""
    lowering.kept = keep
    with torch.no_grad():
        values = lowering.nodes(nodes, [*outputs, *keep])
        named = {name: lowering.read(name) for name in (*variables, *initial, *outputs, *keep)}
        roots = flatten(values)
        if values and isinstance(values[0], Value):
            values[0] = _after_effects(lowering, roots)
            if not outputs:
                named[next(iter(keep))] = values[0]
        roots += flatten(values)
        steps = rewrite(live_steps(lowering.steps, roots), roots)
    return Graph(
        variables,
        values[: len(outputs)],
        initial,
        named,
        steps,
        lowering.dialect,
        lowering.training,
    )


@dataclass(frozen=True)
class Imported:
    program: Program
    state: Mapping[str, Tensor]
    """The initial state, to give to an Executable."""
    inputs: tuple[str, ...]
    """The names of the Program's inputs, in order."""


def import_model(
    model: onnx.ModelProto,
    inputs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    loss: str | None = None,
    trainable: Collection[str] = (),
    state: Collection[str] = (),
    dialect: Dialect | None = None,
) -> Imported:
    """``lower`` and capture in one call. With a ``loss``, the Program is for training.

    The initializers in ``trainable`` get gradients, those in ``state`` can be read and
    written, and the rest are frozen.
    """
    graph = lower(
        model,
        inputs,
        outputs,
        state={*state, *trainable},
        keep=() if loss is None else (loss,),
        training=loss is not None,
        dialect=dialect,
    )
    for name in trainable:
        if not graph.state[name].is_floating_point():
            raise ModelError(f"Initializer {name!r} holds integers, so it cannot be trained.")
    return Imported(graph.capture(loss, trainable), graph.state, tuple(graph.inputs))
