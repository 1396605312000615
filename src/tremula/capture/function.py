"""Captures a function of state and inputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from tremula._torch.functional import functionalize, gradient_hooks
from tremula._torch.modules import checkpoints_as
from tremula._torch.retracing import retrace
from tremula._torch.tracing import is_fake, reads_fake_data, real_tensors
from tremula.capture.cuda_semantics import cuda_semantics
from tremula.capture.recorder import READS_VALUE, Recorder
from tremula.capture.scope import is_capturing, recomputed_alone
from tremula.capture.tensor_hooks import TensorHooks
from tremula.errors import CaptureError, LossError, PlanError, user_source
from tremula.graph import Graph, Key, Spec, ancestors, call, is_view
from tremula.plan import Grouping
from tremula.program import LOSS, Block, Program, note

aten = torch.ops.aten
Function = Callable[[dict[str, Tensor], list[Tensor]], Sequence[Tensor]]


def capture(
    function: Function,
    state: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    *,
    trainable: Collection[str] = (),
    training: bool,
    groups: Mapping[str, Grouping] = {},
    replicas: int = 1,
    retype: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
    setting: Callable[[dict[str, Tensor]], AbstractContextManager[object]] = nullcontext,
) -> Program:
    """Run ``function(state, inputs)`` once, on fake tensors, and return what it computed.

    Args:
        inputs: Examples of one micro-batch. Only shapes and types are read.
        groups: The state that differs between groups of replicas, and has a leading axis for it.
        replicas: How many there are, over all processes.
        retype: The type in which the function sees a tensor of each type.
        setting: Given the state, a context for the function and its gradient hooks to run in.
    """
    recorder = Recorder(replicas, training=training)
    state_specs = {
        name: Spec(_replica_shape(name, tensor, groups.get(name), replicas), retype(tensor.dtype))
        for name, tensor in state.items()
    }
    input_specs = tuple(Spec(tuple(tensor.shape), retype(tensor.dtype)) for tensor in inputs)
    weight_hooks = {name: gradient_hooks(state[name]) for name in trainable}
    hooks = TensorHooks(recorder)
    with (
        recorder.active(),
        _Undispatched(recorder, hooks),
        cuda_semantics(),
        checkpoints_as(recomputed_alone, when=is_capturing),
    ):
        fake_state = {
            name: (recorder.parameter if name in trainable else recorder.input)(
                Key("state", name), spec
            )
            for name, spec in state_specs.items()
        }
        fake_inputs = [recorder.input(Key("input", i), spec) for i, spec in enumerate(input_specs)]
        for name in filter(trainable.__contains__, state):
            for hook in weight_hooks[name]:
                hooks.add(fake_state[name], hook)
        try:
            with setting(fake_state):
                results = list(function(dict(fake_state), list(fake_inputs)))
                hooks.record()
        except TypeError as error:  # PyTorch lists the arguments' types. Name the user's own.
            error.args = tuple(
                a.replace("FakeTensor", "Tensor") if isinstance(a, str) else a for a in error.args
            )
            raise
    for result in results:
        if id(result) in recorder.padded:
            raise recorder.padded[id(result)].refusal
    gradient_outputs = {
        index: recorder.watched[id(result)][1]
        for index, result in enumerate(results)
        if id(result) in recorder.watched
    }
    outputs = {Key("output", index): result for index, result in enumerate(results)}
    raw = recorder.finish(outputs | recorder.assumptions, prune=False)
    # Marks are outputs for now, because a loss trains whether or not it is returned.
    if training:
        marks = {Key("mark", index): mark for index, mark in enumerate(_loss_marks(raw))}
        raw = replace(raw, outputs={**raw.outputs, **marks})
    graph = _without_copies(functionalize(raw))
    if training:
        graph = _choose_loss(graph)
    return Program(
        graph,
        input_specs,
        tuple(Spec(tuple(result.shape), result.dtype) for result in results),
        state_specs,
        parameters=frozenset(trainable if training else ()),
        groups=dict(groups),
        replicas=replicas,
        gradient_rules=tuple(map(_without_copies, recorder.gradient_rules)),
        gradient_outputs=gradient_outputs,
        blocks=_blocks(graph),
        host_functions=tuple(recorder.keep_alive),
    )


class _Undispatched(TorchFunctionMode):
    """Handles what the dispatcher never sees: gradient hooks, and direct access to data."""

    def __init__(self, recorder: Recorder, hooks: TensorHooks) -> None:
        super().__init__()
        self._recorder, self._hooks = recorder, hooks

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.register_hook and is_fake(args[0]):
            tensor, hook = args
            self._hooks.add(tensor, hook, handle := tensor.register_hook(hook))
            return handle
        if function in (Tensor.numpy, Tensor.__array__):
            if not self._recorder.constant_values.holds(args[0]):
                raise CaptureError(READS_VALUE, user_source())
            with real_tensors():
                real = (
                    self._recorder.constant_values.value(args[0]) if is_fake(args[0]) else args[0]
                )
                return function(real, *args[1:], **(kwargs or {}))
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            if Spec.of(args[0]).shape != args[1].shape:
                raise CaptureError(
                    "Assigning to .data cannot change a tensor's shape in a compiled model. "
                    "Use a new tensor instead.",
                    user_source(),
                )
            args[0].data.copy_(args[1].detach())
            return None
        try:
            return function(*args, **(kwargs or {}))
        except RuntimeError as error:
            if reads_fake_data(error):
                raise CaptureError(READS_VALUE, user_source()) from None
            raise


def _replica_shape(
    name: str, tensor: Tensor, grouping: Grouping | None, replicas: int
) -> tuple[int, ...]:
    if grouping is None:
        return tuple(tensor.shape)
    count = grouping.count(replicas)
    if tensor.shape[:1] != (count,):
        raise PlanError(
            f"{name} has a value for each of {count} groups of replicas, so its first dimension "
            f"must be {count}, but its shape is {list(tensor.shape)}."
        )
    return tuple(tensor.shape[1:])


def _loss_marks(graph: Graph) -> list[fx.Node]:
    return [n for n in graph.nodes if note(n).loss and n.target is aten.clone.default]


def _without_copies(graph: Graph) -> Graph:
    """Replace what ``copy_`` functionalises to, which has no derivative, by a broadcast."""

    def apply(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target is aten.copy.default:
            return args[1].to(args[0].dtype).expand(args[0].shape).contiguous()
        return call(node, args, kwargs)

    return retrace(graph, apply) if graph.uses({aten.copy.default}) else graph


def _choose_loss(graph: Graph) -> Graph:
    """Make the one mark that feeds no other the loss."""
    marks = _loss_marks(graph)
    feeding = ancestors(operand for mark in marks for operand in mark.all_input_nodes)
    final = [mark for mark in marks if mark not in feeding]
    if not final:
        raise LossError("Couldn't find a loss in graph!", user_source())
    if len(final) > 1:
        raise LossError(
            "Multiple independent losses found in graph. Graph must have one final loss.",
            note(final[-1]).source,
            len(final),
        )
    outputs = {key: node for key, node in graph.outputs.items() if key.kind != "mark"}
    return graph.extract({**outputs, LOSS: final[0]})


def _blocks(graph: Graph) -> tuple[Block, ...]:
    blocks = {block for node in graph.nodes if (block := note(node).block) is not None}
    variable = {node for key, node in graph.inputs.items() if key not in graph.constants}
    for node in graph.nodes if blocks else ():
        if variable.isdisjoint(node.all_input_nodes):
            continue
        variable.add(node)
        computes = not is_view(node) and getattr(node.target, "namespace", None) == "aten"
        if computes and note(node).block is None:
            raise CaptureError(
                "No active Block, all the ops must belong to a Block. Start the first block "
                "before this operator, or move the operator into one.",
                note(node).source,
            )
    return tuple(sorted(blocks, key=lambda block: (block.phase or 0, block.stage, block.ipu)))
