"""Captures the function for one micro-batch, with all that is needed to stand in for it later."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tremula._compile.batch import Batch
from tremula._compile.guards import Borrowed, Guards
from tremula._compile.settings import Settings
from tremula._compile.stand_ins import StandIns, check_plain
from tremula._compile.structure import TENSOR, Form, Leaves, flatten, kept_objects, rebuild
from tremula._compile.symbols import Formula, Symbols, formula_of
from tremula._compile.tables import Table
from tremula._compile.watcher import Watcher
from tremula._torch.modules import backward_hooks, without_compilers, without_validation
from tremula.capture import capture, set_block
from tremula.capture.backward_hooks import recording_backward_hooks
from tremula.capture.scope import current_recorder
from tremula.capture.static_calls import static_calls
from tremula.errors import CaptureError, user_source
from tremula.graph import Key
from tremula.ops import mark_loss
from tremula.program import Block, Program


class Template(NamedTuple):
    """Makes a Python object again, from a call's outputs and values."""

    form: Form
    outputs: list[int]
    formulas: list[Formula]

    def fill(self, outputs: Sequence[Tensor], values: Sequence[Any]) -> Any:
        tensors = map(outputs.__getitem__, self.outputs)
        return rebuild(self.form, tensors, (formula(values) for formula in self.formulas))


@dataclass(eq=False)
class Recording:
    program: Program
    weights: Borrowed
    trainable: dict[str, Tensor]
    guards: Guards
    symbols: Symbols
    result: Template
    loss: int | None
    """Its place among the outputs."""
    stores: list[tuple[Table, Any, Template]]
    """What the function leaves in attributes and dictionaries."""
    returned: int
    """How many outputs belong to the result. The rest are stored."""
    attached: list[int]
    """The outputs besides the loss that a gradient could come back to."""
    carries: bool
    """Whether one micro-batch stores something that the next reads."""

    def finish(self, outputs: Sequence[Tensor], values: Sequence[Any]) -> Any:
        """Store what the function would have, and return its result."""
        for table, key, template in self.stores:
            table.put(key, template.fill(outputs, values))
        return outputs[0] if self.result.form is TENSOR else self.result.fill(outputs, values)


class Attempt:
    """One run of the function on fake tensors."""

    def __init__(
        self,
        settings: Settings,
        batch: Batch,
        varying: Container[Any] | None,
        hooked: Sequence[nn.Module] = (),
    ) -> None:
        """With ``varying`` of None, there are no Symbols. ``hooked`` have backward hooks."""
        self._settings, self._batch, self._hooked = settings, batch, hooked
        self._symbols = symbols = Symbols()
        self._values = list(batch.leaves.values)
        if varying is None:
            count = len(self._values)
            symbols.require(lambda given: _typed(given[:count]), _typed(self._values))
        else:
            self._values = list(itertools.starmap(symbols.new, enumerate(self._values)))
        self.watcher = Watcher(symbols, varying or (), list(batch.leaves.values))
        self._outputs: list[Tensor] = []

    def run(
        self, examples: Sequence[Tensor], divisor: int | None, trains: Container[int] | None
    ) -> Recording:
        """What trains is the loss over ``divisor``. With None, nothing does."""
        self._divisor, self._trains = divisor, trains
        _check_arguments(self._batch, training=divisor is not None)
        training = divisor is not None
        program = capture(self._call, {}, examples, training=training, setting=self._setting)
        state = self._stand_ins
        parameters = frozenset(state.parameters if training else ())
        program = replace(program, state=state.specs, parameters=parameters)
        if training and not program.trainable:
            raise CaptureError("The loss depends on no weight that trains.", self._settings.source)
        _check_overlap(state.tensors, {*program.trainable, *program.written})
        weights = Borrowed({Key("state", name): x for name, x in state.tensors.items()})
        trainable = {name: state.tensors[name] for name in program.trainable}
        guards = Guards(self.watcher, weights, [(table, key) for table, key, _ in self._changes])
        return Recording(
            *(program, weights, trainable, guards, self._symbols),
            *(self._result, self._loss, self._stores),
            returned=self._returned,
            attached=self._attached,
            carries=any(itertools.starmap(guards.depend_on, self._changes)),
        )

    def has_symbols(self) -> bool:
        return bool(self._values or self.watcher.variables)

    def loose_guard(self) -> Callable[[], bool]:
        """Whether the function would probably fail again."""
        return Guards(self.watcher, Borrowed({}), []).loosely()

    def hooked_modules(self) -> list[nn.Module]:
        modules = (x for x in self.watcher.reached.values() if issubclass(type(x), nn.Module))
        return [module for module in modules if any(backward_hooks(module)[:2])]

    @contextlib.contextmanager
    def _setting(self, _: object) -> Iterator[None]:
        settings, watcher = self._settings, self.watcher
        self._stand_ins = StandIns(current_recorder(), self._symbols, watcher.reached, self._trains)
        with (
            without_compilers(),
            without_validation(),
            recording_backward_hooks(nn.ModuleList(self._hooked)),
            _staging(settings.stages),
            static_calls(),
            self._stand_ins,
            watcher.watching([settings.function, *kept_objects(self._batch.form)]),
        ):
            yield
            stored = {(table, key): item for table, key, item in self._changes}
            for table, key, item in watcher.changes():
                if stored.get((table, key), stored) is not item:
                    raise CaptureError("A backward hook stores something.", table.source)

    def _call(self, _: object, inputs: list[Tensor]) -> list[Tensor]:
        source = self._settings.source
        arguments = self._batch.arguments(inputs, self._values)
        before = _contents(arguments)
        with torch.set_grad_enabled(self._divisor is not None):
            result = self._settings.call(*arguments)
        if self._stand_ins.refusal:
            raise self._stand_ins.refusal
        if Counter(map(id, _contents(arguments))) - Counter(map(id, before)):
            raise CaptureError("The function stores something in its arguments.", source)
        if self._stand_ins.reshaped():
            raise CaptureError("The function changes the shape of a weight or a buffer.", source)
        self._result = self._template(result)
        self._returned, self._loss = len(self._outputs), None
        if self._divisor is not None:
            loss = self._settings.loss_of(result, CaptureError)
            self._loss = next((i for i, x in enumerate(self._outputs) if x is loss), None)
            mark_loss(loss / self._divisor if self._divisor > 1 else loss)
        self._changes = self.watcher.changes()
        self._stores = [(table, key, self._template(item)) for table, key, item in self._changes]
        outputs = list(map(self._stand_ins.of, self._outputs))
        self._attached = [i for i, x in enumerate(outputs) if x.requires_grad and i != self._loss]
        return outputs

    def _template(self, x: Any) -> Template:
        leaves = Leaves([], [])
        form = flatten(x, leaves, self.watcher.reached)
        distinct = {id(tensor): tensor for tensor in leaves.tensors}
        numbers = dict(zip(distinct, itertools.count(len(self._outputs))))
        self._outputs += distinct.values()
        outputs = [numbers[id(tensor)] for tensor in leaves.tensors]
        return Template(form, outputs, list(map(formula_of, leaves.values)))


def _typed(values: Sequence[Any]) -> list[tuple[type, Any]]:
    return [(type(value), value) for value in values]


def _contents(arguments: Any) -> list[Any]:
    leaves = Leaves([], [])
    form = flatten(arguments, leaves)
    return [*leaves.tensors, *leaves.values, *kept_objects(form)]


def _check_arguments(batch: Batch, training: bool) -> None:
    for tensor in batch.leaves.tensors:
        check_plain(tensor)
        if training and tensor.requires_grad:
            raise CaptureError(
                "An argument requires a gradient. Compute it inside the function, or detach() it.",
                user_source(),
            )
    if any(isinstance(x, np.ndarray) for x in kept_objects(batch.form)):
        raise CaptureError("An argument is a NumPy array. Pass a tensor.", user_source())


def _check_overlap(tensors: dict[str, Tensor], changing: Container[str]) -> None:
    """In the graph, a change to one tensor would not show in another."""
    end, last = 0, ""
    for name, x in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if not x.numel():
            continue
        if x.data_ptr() < end and (name in changing or last in changing):
            raise CaptureError(
                "Two of the function's tensors share memory, and one of them changes. Use one "
                "tensor, and take views of it inside the function.",
                user_source(),
            )
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        end, last = max((end, last), (x.data_ptr() + span * x.itemsize, name))


@contextlib.contextmanager
def _staging(stages: Sequence[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if stages:
            set_block(Block(0, 0))
        for number, module in enumerate(stages, 1):
            block = Block(number, number)
            hook = module.register_forward_pre_hook(lambda *_, b=block: set_block(b), prepend=True)
            stack.enter_context(hook)
        yield
