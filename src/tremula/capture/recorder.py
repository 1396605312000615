"""The tracer for users' code. It writes down what autograd would do as part of the graph."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tremula._torch.functional import (
    custom_backward,
    functionalize,
    is_custom_function,
)
from tremula._torch.modules import reads_value_needlessly
from tremula._torch.tracing import (
    DATA_DEPENDENT,
    UNSUPPORTED,
    Tracer,
    is_fake,
    map_tensors,
    mutated_arguments,
    real_tensors,
    storage_id,
)
from tremula.capture.constant_values import ConstantValues
from tremula.capture.operators import REPLACEMENTS, harmonize
from tremula.errors import CaptureError, ShapeError, user_source
from tremula.graph import Graph, Key, Spec, tensors_in
from tremula.ops import primitives
from tremula.ops.control import guard
from tremula.program import Note

aten = torch.ops.aten
Backward = Callable[..., Sequence[Tensor | None]]
READS_VALUE = (
    "The model reads a tensor's value in Python (an `if`, item(), numpy() or the like), but "
    "forward() runs only once, at compilation, when values are unknown. Compute both "
    "alternatives and choose with torch.where(), or return the tensor and read it outside."
)


class Padded(NamedTuple):
    """Stands for a tensor whose shape depends on values. Only a few operators may see it."""

    tensor: Tensor
    refusal: CaptureError
    lengths: Tensor | None = None


class Recorder(Tracer):
    """Records a forward pass so that differentiating the graph equals differentiating it.

    A graph has no ``no_grad``, ``.data``, custom backward functions or hooks. So wherever
    autograd would stop, the graph gets a ``detach``, and wherever it would run the user's
    code, a ``with_gradient`` node.
    """

    def __init__(
        self, replicas: int, parent: "Recorder | None" = None, training: bool = True
    ) -> None:
        super().__init__(parent=parent)
        self.note: Note = Note()
        self.replicas = replicas
        self.training = training and parent is None
        self.constant_values = ConstantValues(self)
        self.follows_autocast = parent is None
        self.mixes_types = True
        """Whether operands may differ in type as they may on an IPU."""
        self.stand_in: Callable[[Tensor], Tensor] = parent.stand_in if parent else lambda t: t
        """What stands for a real tensor that is state; any other tensor stands for itself."""
        self.assumptions: dict[Key, Tensor] = {}
        self.padded: dict[int, Padded] = {}
        self.region_numbers = itertools.count(2)
        self.gradient_rules: list[Graph] = []
        self.watched: dict[int, tuple[Tensor, int]] = {}
        """By id: each stand-in for a gradient, and the number of its ``watch`` node."""
        self._parameters: set[int] = set()
        self._conjugates: set[int] = set()  # Copies that PyTorch makes out of autograd's sight.
        self._owners: dict[int, Tensor] = {}  # The first tensor seen in each storage.
        self._carrying: set[int] = set()  # Storages whose values a gradient may flow through.
        self._overwritten: dict[tuple[Any, int], Tensor] = {}
        self._resolved: set[Any] = set()

    def parameter(self, key: Key, spec: Spec) -> Tensor:
        """An input that gradients flow to."""
        tensor = self.input(key, spec)
        self._track_gradient(tensor)
        return tensor

    def _track_gradient(self, leaf: Tensor) -> None:
        self._parameters.add(id(leaf.requires_grad_()))
        self._owners.setdefault(storage_id(leaf), leaf)
        self._carrying.add(storage_id(leaf))

    def constant(self, tensor: Tensor) -> Tensor:
        if (fake := self.stand_in(tensor)) is not tensor:
            return fake
        fake = super().constant(tensor)
        self.constant_values.add([fake])
        return fake

    def assume(self, condition: Tensor, message: str) -> None:
        if self._has_parent:  # Only the outermost graph's outputs are checked.
            raise CaptureError(READS_VALUE, user_source())
        with self.noting(replace(self.note, source=user_source())), self.below_dispatcher():
            truth = self.record(aten.all.default, condition)
            if (taken := guard()) is not None:  # It need not hold in a branch that is not taken.
                truth = self.record(aten.ge.Tensor, truth, taken)
        self.assumptions[Key("assumption", (len(self.assumptions), message))] = truth

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_tensors(self.stand_in, (args, kwargs))
        source = self.note.source or user_source()
        try:
            with self.noting(replace(self.note, source=source)):
                return self._with_autograd(op, args, kwargs)
        except DATA_DEPENDENT:
            with self.noting(replace(self.note, source=source)):
                return self._with_known_values(op, args, kwargs)
        except RuntimeError as error:
            # From ATen, anything else means bad operands, and eager PyTorch would say the same.
            if op.namespace == "aten" and not isinstance(error, UNSUPPORTED):
                raise
            raise CaptureError(
                f"The operator {op} cannot be captured ({error}). Write it with other operators "
                "or, if it is your own, describe its results with torch.library.register_fake.",
                source,
            ) from error
        except TypeError as error:  # Some of PyTorch's rules for shapes break on empty tensors.
            empty = next((x for x in tensors_in((args, kwargs)) if not x.numel()), None)
            if empty is None:
                raise
            raise CaptureError(
                f"Zero-sized tensors are unsupported (Got shape {list(empty.shape)}) in {op}. "
                "Skip the operator when its operand is empty.",
                source,
            ) from error

    def _with_known_values(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An operator whose result's shape, or a Python value, comes from its operands' data."""
        if self.constant_values.holds((args, kwargs)) and not mutated_arguments(op, args, kwargs):
            args, kwargs = map_tensors(self.constant_values.value, (args, kwargs))
            with real_tensors():
                result = op(*args, **kwargs)
            return map_tensors(lambda tensor: self.record(aten.clone.default, tensor), result)
        if op is aten.index.Tensor and self.constant_values.holds(list(filter(_is_mask, args[1]))):
            indices: list[Tensor | None] = []
            for index in args[1]:
                with real_tensors():
                    indices += (
                        self.constant_values.value(index).nonzero().T
                        if _is_mask(index)
                        else [index]
                    )
            return self._with_autograd(op, (args[0], indices), kwargs)
        if op is aten._local_scalar_dense.default and reads_value_needlessly():
            return False
        raise _data_dependence(op, self.note.source) from None

    def record(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        known = (
            torch.Tag.nondeterministic_seeded not in op.tags
            and op.namespace != "tremula"
            and self.constant_values.holds((args, kwargs))
        )
        last = next(iter(reversed(self.graph.nodes)), None)
        result = super().record(op, *args, **kwargs)
        written = list(tensors_in((result, mutated_arguments(op, args, kwargs))))
        for tensor in written:
            self._owners.setdefault(storage_id(tensor), tensor)
        if known:
            self.constant_values.add(written, _nodes_after(self.graph, last))
        else:
            self.constant_values.discard(written)
        return result

    def _with_autograd(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.detach.default:
            # Autograd also calls this to save a tensor. Whether it detaches shows at its uses.
            # A real alias would refer back to a saved result, in a cycle that is never freed.
            result = self.record(op, args[0])
            self.node(result).target = aten.alias.default
            return result
        if op is aten._linalg_check_errors.default and not self._has_parent:
            message = f"{args[1]}: the matrix is singular, or not positive definite."
            return self.assume(self.record(aten.eq.Scalar, args[0], 0), message)
        for tensor in tensors_in((args, kwargs)) if torch.is_grad_enabled() else ():
            if self._is_unresolved(tensor):
                with torch.overrides.enable_reentrant_dispatch():
                    self.resolve(tensor)
        targets = mutated_arguments(op, args, kwargs)
        if not all(map(is_fake, targets)):
            if not any(map(is_fake, tensors_in((args, kwargs)))):
                return self._on_host(op, args, kwargs, targets)
            raise CaptureError(
                "The model changes a tensor that is neither an input, a parameter nor a buffer, "
                "so the change would be lost. Register the tensor with register_buffer().",
                self.note.source,
            )
        hidden = [self._before_hidden_write(t) for t in targets if self._hides_write(t)]
        carries = False

        def operand(tensor: Tensor) -> Tensor:
            nonlocal carries
            if not is_fake(tensor) or storage_id(tensor) not in self._carrying:
                return tensor
            if torch.is_grad_enabled() and self._is_attached(tensor):
                carries = True
                return tensor
            if any(tensor is target for target in targets):
                return tensor
            return self.record(aten.detach.default, tensor)

        args, kwargs = map_tensors(operand, (args, kwargs))
        if op in REPLACEMENTS:
            result = REPLACEMENTS[op](self.record, *args, **kwargs)
        else:
            result = self.record(op, *harmonize(self.record, op, args, self.mixes_types), **kwargs)
        if carries:
            self._carrying.update(map(storage_id, tensors_in(result)))
            if op is aten.clone.default and (args[0].is_conj() or args[0].is_neg()):
                self._conjugates.add(id(result))
        for owner, old in hidden:
            self._after_hidden_write(owner, old)
        return result

    def _on_host(self, op: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        """Python's side effects happen once, at capture. So do those on its own tensors."""
        for target in targets:
            self.forget_constant(target)
        with real_tensors():
            return op(*args, **kwargs)

    def _is_attached(self, tensor: Tensor) -> bool:
        if not tensor.requires_grad:
            return id(tensor) in self._conjugates
        return id(tensor) in self._parameters or tensor.grad_fn is not None

    def _hides_write(self, target: Tensor) -> bool:
        """Whether autograd does not see this write, as in ``x.data.clamp_()``."""
        owner = self._owners.get(storage_id(target))
        seen = torch.is_grad_enabled() and self._is_attached(target)
        return owner is not None and not seen and self._is_attached(owner)

    def _before_hidden_write(self, target: Tensor) -> tuple[Tensor, Tensor]:
        owner = self._owners[storage_id(target)]
        old = self.record(aten.clone.default, owner)
        self._overwritten.setdefault((owner.grad_fn, owner.output_nr), old)
        return owner, old

    def _after_hidden_write(self, owner: Tensor, old: Tensor) -> None:
        """Give ``owner`` its new value, and the gradient of its old one."""
        zero = self.record(aten.sub.Tensor, old, self.record(aten.detach.default, old))
        zero = self.record(aten.nan_to_num.default, zero)  # Where ``old`` is infinite.
        new = self.record(aten.add.Tensor, self.record(aten.detach.default, owner), zero)
        self.record(aten.copy_.default, owner, new)

    def _is_unresolved(self, tensor: Tensor) -> bool:
        if not (self.training and tensor.requires_grad and is_fake(tensor)):
            return False
        return is_custom_function(tensor.grad_fn) and tensor.grad_fn not in self._resolved

    def resolve(self, tensor: Tensor) -> None:
        """If ``tensor`` came from a custom autograd Function, record its backward method."""
        if not self._is_unresolved(tensor):
            return
        function: Any = tensor.grad_fn
        self._resolved.add(function)
        with real_tensors():
            outputs = {t.output_nr: t for t in self.tensors() if t.grad_fn is function}
        inputs = [self._tensor_at(edge) for edge in function.next_functions if edge[0] is not None]
        for source in inputs:
            self.resolve(source)

        def backward(*gradients: Tensor) -> list[Tensor | None]:
            return custom_backward(function, dict(zip(outputs, gradients, strict=True)))

        values = list(outputs.values())
        for old, new in zip(values, self.with_gradient(values, inputs, backward), strict=True):
            self.bind(old, self.node(new))
            self._carrying.add(storage_id(old))

    def _tensor_at(self, edge: tuple[Any, int]) -> Tensor:
        if hasattr(edge[0], "variable"):
            return edge[0].variable
        if edge in self._overwritten:
            return self._overwritten[edge]
        with real_tensors():
            return next(t for t in reversed(self.tensors()) if (t.grad_fn, t.output_nr) == edge)

    def watch(self, tensor: Tensor) -> Tensor:
        self.resolve(tensor)
        if tensor.is_floating_point() and not tensor.requires_grad:  # No weight precedes it.
            self._track_gradient(tensor)
        number = len(self.watched)
        self.intercept([tensor], lambda: [self._record_directly(primitives.watch, tensor, number)])
        stand_in = torch.zeros_like(tensor)
        self.watched[id(stand_in)] = (stand_in, number)
        return stand_in

    def with_gradient(
        self, values: list[Tensor], inputs: list[Tensor], backward: Backward
    ) -> list[Tensor]:
        """``values``, whose gradients ``backward`` turns into those of ``inputs``."""
        rule = Recorder(self.replicas, parent=self)
        with rule.active(gradients=False):
            gradients = [rule.input(Key("gradient", i), Spec.of(t)) for i, t in enumerate(values)]
            results = {
                Key("output", index): _fitted(result, source)
                for index, (source, result) in enumerate(
                    zip(inputs, backward(*gradients), strict=True)
                )
            }
        self.gradient_rules.append(functionalize(rule.finish(results, prune=False)))
        number = len(self.gradient_rules) - 1
        return self._record_directly(
            primitives.with_gradient, values, inputs, rule.captured, number
        )

    def _record_directly(self, op: Any, *args: Any) -> Any:
        with self.below_dispatcher():
            return self.record(op.default, *args)

    def intercept(self, tensors: list[Tensor], build: Callable[[], Sequence[Tensor]]) -> None:
        """Replace ``tensors`` by ``build()``, in the uses that they already have too."""
        old = [self.node(tensor) for tensor in tensors]
        uses = [list(node.users) for node in old]
        last = next(iter(reversed(self.graph.nodes)))
        new = [self.node(tensor) for tensor in build()]
        added = _nodes_after(self.graph, last)
        if first := min((user for users in uses for user in users), default=None):
            if any(n not in added and not n < first for a in added for n in a.all_input_nodes):
                raise CaptureError(
                    "A gradient hook that reads other tensors must be registered before its "
                    "tensor is used. Call register_hook() straight after computing the tensor.",
                    user_source(),
                )
            for node in added:
                node.meta["note"] = replace(first.meta["note"], loss=False)
                first.prepend(node)
        for tensor, before, after, users in zip(tensors, old, new, uses, strict=True):
            for user in users:
                user.replace_input_with(before, after)
            self.bind(tensor, after)
        self.constant_values.discard(tensors)


def _nodes_after(graph: fx.Graph, last: fx.Node | None) -> list[fx.Node]:
    """The calls that were recorded after ``last``."""
    nodes = []
    for node in reversed(graph.nodes):
        if node is last or node.op != "call_function":
            break
        nodes.append(node)
    return nodes[::-1]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _fitted(gradient: Tensor | None, source: Tensor) -> Tensor:
    """As autograd does, take None for zeros, and sum over the axes that were broadcast."""
    return torch.zeros_like(source) if gradient is None else gradient.sum_to_size(source.shape)


def _data_dependence(op: Any, source: str | None) -> CaptureError:
    if torch.Tag.dynamic_output_shape in op.tags:
        return ShapeError(
            f"The shape of the result of {op} depends on tensor values, but a compiled model has "
            "static shapes. Keep the shape and mask instead, for example with torch.where().",
            source,
        )
    return CaptureError(READS_VALUE, source)
