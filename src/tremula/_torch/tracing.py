"""Records ATen calls on fake tensors as a Graph.

This does the job of ``make_fx`` for static shapes. It exists because the engine needs to
know each tensor's node while tracing (for gradient rules and annotations), to add inputs
as they are first needed, and to retrace cheaply, since every transform is a retrace.
"""

import contextlib
import functools
import gc
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tremula._torch.shapes import fake_empty, fake_result
from tremula.graph import Graph, Key, Spec, add_call, add_input, tensors_in, value

aten = torch.ops.aten
CPU = torch.device("cpu")
DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)
UNSUPPORTED = (UnsupportedOperatorException, NotImplementedError)
_PLAIN = frozenset({int, float, bool, type(None)})

_current: ContextVar["Tracer | None"] = ContextVar("tracer", default=None)


def current_tracer() -> "Tracer | None":
    return _current.get()


def active_tracer() -> "Tracer":
    """For code that runs only during a trace."""
    tracer = _current.get()
    assert tracer is not None
    return tracer


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def reads_fake_data(error: RuntimeError) -> bool:
    """Whether C++ code failed by reading a fake tensor's memory directly."""
    return "its data is not allocated yet" in str(error)


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory, for as long as they live."""
    return tensor.untyped_storage()._cdata


def version(tensor: Tensor) -> int:
    """Rises whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Suspend tracing, so that operators compute."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@functools.cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def mutated_arguments(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    if not op._schema.is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return list(tensors_in(written))


def map_tensors(function: Callable[[Tensor], Any], values: Any) -> Any:
    """Apply ``function`` to the tensors in an operator's arguments."""
    if isinstance(values, Tensor):
        return function(values)
    if isinstance(values, (tuple, list)):
        items = [x if type(x) in _PLAIN else map_tensors(function, x) for x in values]
        return items if isinstance(values, list) else tuple(items)
    if isinstance(values, dict):
        return {name: map_tensors(function, item) for name, item in values.items()}
    return values


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing makes many objects and little garbage. Searching for it would take a fifth longer."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def _start_autograd() -> None:
    """Fake tensors leave a pretended GPU behind. If autograd first ran after that, it would start
    a thread for it, and then refuse to run in a forked child."""
    if not torch.cuda.is_available():
        with real_tensors(), torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device=CPU, requires_grad=True).backward()


class Tracer(TorchDispatchMode):
    """Inside ``with tracer.active()``, torch calls are recorded instead of computed."""

    follows_autocast = False
    """Only a user's own code means it: a graph has its casts already."""

    def __init__(self, device: torch.device = CPU, parent: "Tracer | None" = None) -> None:
        super().__init__()
        _start_autograd()
        self.device = device
        self.note: Any = None
        """Attached to each node that is recorded."""
        self.graph = fx.Graph()
        self.inputs: dict[Key, Tensor] = {}
        self.captured: list[Tensor] = []
        """The parent's tensors that this trace has used, as inputs of kind ``captured``."""
        self.constants: dict[Key, Tensor] = {}
        self.keep_alive: list[object] = parent.keep_alive if parent else []
        """What the graph refers to by number, and so cannot hold on to itself."""
        self._fake_mode: FakeTensorMode = (
            parent._fake_mode if parent else FakeTensorMode(allow_non_fake_inputs=True)
        )
        self._has_parent = parent is not None
        self._input_nodes: dict[Key, fx.Node] = {}
        # Both hold on to their tensors, or ids would be reused.
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._lifted: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def continuing(cls, graph: Graph, device: torch.device) -> "Tracer":
        """A tracer with the inputs of ``graph``, whose nodes' fake tensors it can use."""
        tracer = cls(device)
        for node in (*graph.inputs.values(), *graph.nodes[:1]):
            tracer._fake_mode = next(tensors_in(value(node))).fake_mode  # type: ignore[attr-defined]
        tracer.constants = dict(graph.constants)
        for key, node in graph.inputs.items():
            tracer._add_input(key, value(node))
        return tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo never sees a trace, and hiding from it costs time on each call.

    @contextlib.contextmanager
    def active(self, gradients: bool = True) -> Iterator[None]:
        token = _current.set(self)
        try:
            with (
                collector_paused(),
                _disable_current_modes(),
                torch.inference_mode(False),
                torch.set_grad_enabled(gradients),
                torch.autograd.set_multithreading_enabled(False),
                contextlib.nullcontext() if self.follows_autocast else torch._C._DisableAutocast(),
                self._fake_mode,
                self,
            ):
                yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def noting(self, note: Any) -> Iterator[None]:
        previous, self.note = self.note, note
        try:
            yield
        finally:
            self.note = previous

    @contextlib.contextmanager
    def below_dispatcher(self) -> Iterator[None]:
        """Operators give fake results, and only ``record`` adds to the graph."""
        with real_tensors(), torch.no_grad(), self._fake_mode:
            yield

    def input(self, key: Key, spec: Spec) -> Tensor:
        """The input named ``key``, which is made on first use."""
        if key not in self.inputs:
            self._add_input(key, self.empty(spec))
        return self.inputs[key]

    def empty(self, spec: Spec) -> Tensor:
        """A fake tensor that no node stands for yet."""
        with torch._C.DisableTorchFunction():
            return fake_empty(self._fake_mode, spec.shape, spec.strides, spec.dtype, self.device)

    def constant(self, tensor: Tensor) -> Tensor:
        """The input that stands for a real tensor, with the value that it has now."""
        if id(tensor) not in self._lifted:
            key = Key("constant", 1 + max((key.name for key in self.constants), default=-1))
            with real_tensors():
                self.constants[key] = tensor.detach().to(CPU).contiguous().clone()
            self._lifted[id(tensor)] = (tensor, self.input(key, Spec.of(self.constants[key])))
        return self._lifted[id(tensor)][1]

    def number(self, number: float, dtype: torch.dtype) -> Tensor:
        """A constant, which unlike a literal is no part of a routine's code."""
        with real_tensors():
            tensor = torch.tensor(number, dtype=dtype, device=CPU)
        return self.constant(tensor)

    def forget_constant(self, tensor: Tensor) -> None:
        """The real tensor is about to change, so its next use is another constant."""
        self._lifted.pop(id(tensor), None)

    def node(self, tensor: Tensor) -> fx.Node:
        if not is_fake(tensor):
            tensor = self.constant(tensor)
        if id(tensor) not in self._nodes:
            if not self._has_parent:
                raise NotImplementedError("it uses a tensor that an earlier compilation left over")
            self._add_input(Key("captured", len(self.captured)), tensor)
            self.captured.append(tensor)
        return self._nodes[id(tensor)][1]

    def bind(self, tensor: Tensor, node: fx.Node) -> None:
        """From now on, uses of ``tensor`` are uses of ``node``."""
        self._nodes[id(tensor)] = (tensor, node)

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._nodes.values()]

    def record(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Add one call to the graph. Only for use below the dispatcher."""
        operands = map_tensors(self.node, args), kwargs and map_tensors(self.node, kwargs)
        if self._lifted:
            args, kwargs = map_tensors(
                lambda t: t if is_fake(t) else self.constant(t), (args, kwargs)
            )
        result = fake_result(self._fake_mode, op, args, kwargs)
        if next(tensors_in(result), None) is not None or op._schema.is_mutable:
            self._track(result, add_call(self.graph, op, *operands))
        return result

    def add(self, result: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Add one call, whose fake result is known already."""
        self._track(result, add_call(self.graph, op, *map_tensors(self.node, (args, kwargs))))

    def finish(self, outputs: Mapping[Key, Tensor], prune: bool = True) -> Graph:
        """The Graph that computes ``outputs``. Prune only a graph without in-place operators."""
        return self.finish_at({key: self.node(tensor) for key, tensor in outputs.items()}, prune)

    def finish_at(self, results: Mapping[Key, fx.Node], prune: bool = True) -> Graph:
        """Pruning ends the trace."""
        kept = set(results.values())
        for node in reversed(self.graph.nodes) if prune else ():
            if not node.users and node not in kept:
                self.graph.erase_node(node)
        nodes = tuple(node for node in self.graph.nodes if node.op == "call_function")
        inputs = {k: x for k, x in self._input_nodes.items() if not prune or x.users or x in kept}
        constants = {key: x for key, x in self.constants.items() if key in inputs}
        return Graph(nodes, inputs, results, constants)

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.record(op, *args, **kwargs)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        with torch._C.DisableTorchFunction():
            if op is aten.lift_fresh.default and not is_fake(args[0]):
                return self._literal(args[0])
            if op is aten._conj.default and not isinstance(args[0], Tensor):  # From ``z * 1j``.
                return self.record(
                    aten.scalar_tensor.default, args[0].conjugate(), dtype=torch.cfloat
                )
            if op is aten._conj.default and not is_fake(args[0]) and args[0].is_conj():
                with real_tensors():  # The caller counts on the mark, which a constant drops.
                    unmarked = args[0].conj()
                return self.dispatch(aten.alias.default, (self.constant(unmarked),), {})
            return self.dispatch(op, args, kwargs or {})

    def _literal(self, tensor: Tensor) -> Tensor:
        """``torch.tensor(...)``: a fresh tensor, which the caller may change."""
        if tensor.dim():
            return self.dispatch(aten.clone.default, (self.constant(tensor),), {})
        with real_tensors():
            number = tensor.item()
        options = {"dtype": tensor.dtype, "device": self.device}
        return self.dispatch(aten.full.default, ([], number), options)

    def _add_input(self, key: Key, tensor: Tensor) -> None:
        self.inputs[key] = tensor
        with self.graph.inserting_before(None):
            self._input_nodes[key] = add_input(self.graph)
        self._track(tensor, self._input_nodes[key])
        self._input_nodes[key].meta["spec"] = Spec.of(tensor)  # Survives t_() and the like.

    def _track(self, result: Any, node: fx.Node) -> None:
        node.meta.update(val=result, note=self.note)
        if isinstance(result, Tensor):
            self.bind(result, node)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._track(item, add_call(self.graph, operator.getitem, (node, index), {}))
