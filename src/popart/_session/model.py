"""An ONNX model and a session's settings -> the engine's Program."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor

from popart import _dialect as dialects
from popart._data_flow import InputShapeInfo
from popart._enums import RecomputationType
from popart._errors import popart_exception
from popart._logging import log
from popart._options import SessionOptions
from popart._session.hints import check_exclusions
from popart._tensor_info import ONNX_TYPES, TensorInfo, from_onnx_type
from tremula import onnx as importer
from tremula.capture import set_block
from tremula.plan import Grouping
from tremula.program import Block, Program

_FLOATS = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE")}
_EXPORTERS = ("pytorch", "tf2onnx")
_INDICES = {onnx.TensorProto.INT32, onnx.TensorProto.INT64}


@dataclass(frozen=True)
class _Input:
    shape: tuple[int, ...]
    dtype: int


class Model:
    """The model's structure, and how it is lowered for one session."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        shapes: InputShapeInfo,
        options: SessionOptions,
        loss: str | None,
    ) -> None:
        self.proto, self.loss, self.training = proto, loss, loss is not None
        self._shapes = {name: shapes.get(name) for name in shapes.getAllTensorIds()}
        self._options, self._replicas = options, options.getGlobalReplicationFactor()
        self.blocks: dict[importer.Node, Block] = {}
        """Where each node runs. It is filled between lowering and capture."""
        self._dialect = dialects.make_dialect(
            training=self.training,
            options=dialects.DialectOptions(
                place=self.blocks.get,
                checkpoints=options.autoRecomputation is not RecomputationType.NoRecompute,
                replicas=self._replicas,
                strided_channel_grouping=options.groupNormStridedChannelGrouping,
            ),
        )
        importer.check_model(proto, self._dialect)
        graph = proto.graph
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        stored = importer.initializers(graph)
        self.inputs = {info.name: info for info in graph.input if info.name not in stored}
        self._order = importer.ordered(graph.node, {*stored, *self.inputs})
        self.tensors = {*stored, *self.inputs, *(n for node in graph.node for n in node.output)}
        self.tensors.discard("")
        self.variables = dialects.variable_settings(proto)
        self.groups: dict[str, Grouping] = {}
        for name, settings in self.variables.items():
            grouping = settings.getReplicaGrouping(self._replicas)
            if name in self.initializers and grouping.getNumGroups() > 1:
                settings.shapeOnReplica(self.initializers[name].dims, self._replicas, name)
                self.groups[name] = Grouping(grouping.getGroupSize(), grouping.getStride())
        check_exclusions(graph)
        self._written = dialects.written_state(proto)
        for name in self._shapes.keys() - self.tensors:
            log.warn(f"InputShapeInfo names {name!r}, but the inputs are {list(self.inputs)}.")
        for name in options.updatableNamedBuffers:
            if name not in self.initializers:
                raise popart_exception(f"updatableNamedBuffers: {name!r} is not an initializer.")
        for name in options.tensorLocationSettingsOverride:
            if not {name, name.partition("___")[2]} & self.tensors:
                raise popart_exception(f"tensorLocationSettingsOverride: there is no {name!r}.")
        if loss is not None and loss not in self.tensors:
            raise popart_exception(f"Could not find loss tensor '{loss}' in main graph tensors")

    def sources(self, names: Collection[str]) -> set[str]:
        """``names``, and the tensors that they or the operators with effects are computed from."""
        nodes = importer.needed(self._order, names, self._dialect.effects)
        return {*names, *(name for node in nodes for name in importer.reads(node))}

    def lower(self, outputs: Sequence[str], gradients: Sequence[str] = ()) -> importer.Graph:
        keep = [*gradients, *filter(None, [self.loss])]
        used = self.sources([*outputs, *keep])
        inputs = {name: self._input(name) for name in self.inputs if name in used}
        proto, state = self._as_one_replica_sees_it(inputs), self._changeable() & used
        while True:
            try:
                graph = importer.lower(
                    proto,
                    inputs,
                    outputs,
                    state=state,
                    keep=keep,
                    training=self.training,
                    dialect=self._dialect,
                )
                break
            except importer.NotStaticError as error:
                # An initializer that decides a shape is a constant, whatever the session.
                needed = set(error.tensors)
                if not needed or not needed <= state - self.groups.keys():
                    raise
                state -= needed
        if self.loss is not None and info_of(self.loss, graph.named[self.loss]).nelms() != 1:
            raise popart_exception(f"Loss tensor, '{self.loss}', must be a scalar tensor")
        whole = {n: importer.from_proto(self.initializers[n]) for n in self.groups if n in state}
        return replace(graph, state={**graph.state, **whole})

    def capture(self, graph: importer.Graph, gradients: Sequence[str]) -> Program:
        given = [n for n in (*gradients, self.loss or "") if n in graph.inputs or n in graph.state]
        # A node may return its operand itself, whose gradient has other readers' terms too.
        taps: dict[str, Callable[[Tensor], Tensor]] = {
            n: torch.clone for n in gradients if n not in given
        }
        taps |= {name: self._placing(graph, name) for name in given if self.blocks}
        return graph.capture(
            self.loss,
            list(filter(self.is_weight, graph.state)) if self.training else (),
            taps=taps,
            gradients=gradients,
            groups={name: group for name, group in self.groups.items() if name in graph.state},
            replicas=self._replicas,
        )

    def warn_of_trained_scalars(self, weights: Sequence[str]) -> None:
        """Exporters store the numbers of a formula as initializers too."""
        scalars = [name for name in weights if not self.initializers[name].dims]
        if scalars and self.proto.producer_name in _EXPORTERS:
            log.warn(
                f"The scalar initializers {scalars} will be trained. If they are constants, "
                "freeze them with GraphTransformer.convertInitializersToConstants."
            )

    def _placing(self, graph: importer.Graph, name: str) -> Callable[[Tensor], Tensor]:
        """No node makes an input or a weight, so its gradient goes with its first reader."""
        readers = (step for step in graph.steps if graph.named[name] in step.operands())
        block = self.blocks[next(readers, graph.steps[0]).node]

        def tap(x: Tensor) -> Tensor:
            set_block(block)
            return x

        return tap

    def is_weight(self, name: str) -> bool:
        """Whether an optimiser may update a tensor."""
        return (
            name in self.initializers
            and self.initializers[name].data_type in _FLOATS
            and name not in self._written
            and name not in self._options.updatableNamedBuffers
        )

    def info(self, name: str) -> TensorInfo:
        """Any tensor's type and shape, for one micro-batch on one replica."""
        return info_of(name, self.lower([name]).outputs[0])

    def _changeable(self) -> set[str]:
        """The initializers that are state. The rest are frozen into the Program."""
        names = {*self.groups, *self._options.updatableNamedBuffers}
        if self.training:
            floats = (n for n, tensor in self.initializers.items() if tensor.data_type in _FLOATS)
            return {*names, *self._written, *floats}
        if not self._options.constantWeights:
            others = (n for n, tensor in self.initializers.items() if not _is_shape(tensor))
            return {*names, *self._written, *others}
        writes = any(
            node.op_type == "CopyVarUpdate"
            or (node.op_type == "BatchNormalization" and any(node.output[1:]))
            for node in importer.all_nodes(self._order)
        )
        return names | self._written if writes else names

    def _input(self, name: str) -> _Input:
        kind = self.inputs[name].type.tensor_type
        if name in self._shapes:
            given = self._shapes[name]
            dtype = ONNX_TYPES[given.dataType()]
            if min(given.shape(), default=0) < 0:
                raise popart_exception(f"InputShapeInfo gives '{name}' the shape {given.shape()}.")
            # Programs for the IPU describe an exported model's 64-bit indices as INT32.
            both_indices = {dtype, kind.elem_type} <= _INDICES
            return _Input(tuple(given.shape()), kind.elem_type if both_indices else dtype)
        if not kind.HasField("shape"):
            raise popart_exception(
                f"Could not find tensor {name} in InputShapeInfo, but no shape is specified in "
                "the onnx model"
            )
        sizes = _declared_sizes(kind)
        for size in sizes:
            if isinstance(size, str) or size < 0:
                raise popart_exception(
                    f"Input tensor '{name}' must be specified in InputShapeInfo, as it has shape "
                    f"[{', '.join(map(str, sizes))}], which uses an unknown value '{size}'."
                )
        return _Input(tuple(sizes), kind.elem_type)

    def _as_one_replica_sees_it(self, inputs: Mapping[str, _Input]) -> onnx.ModelProto:
        """Without the group axis of weights, and with InputShapeInfo overriding fixed sizes."""
        overridden = {
            name
            for name, given in inputs.items()
            for size, actual in zip(
                _declared_sizes(self.inputs[name].type.tensor_type), given.shape, strict=False
            )
            if isinstance(size, int) and 0 <= size != actual
        }
        if not overridden and not self.groups:
            return self.proto
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        for info in proto.graph.input:
            if info.name in overridden:
                info.type.tensor_type.ClearField("shape")
        for tensor in proto.graph.initializer:
            if tensor.name in self.groups:
                first = importer.to_numpy(importer.from_proto(tensor)[0], tensor.data_type)
                tensor.CopyFrom(onnx.numpy_helper.from_array(first, tensor.name))
        return proto


def _is_shape(tensor: onnx.TensorProto) -> bool:
    """Whether it looks like a shape or a list of axes, of which exporters write many."""
    return (
        tensor.data_type == onnx.TensorProto.INT64
        and len(tensor.dims) < 2
        and sum(tensor.dims) <= 8
    )


def _declared_sizes(kind: onnx.TypeProto.Tensor) -> list[Any]:
    return [d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in kind.shape.dim]


def info_of(name: str, value: object) -> TensorInfo:
    if not isinstance(value, importer.Value):
        raise popart_exception(f"'{name}' is a sequence or an optional value, not a tensor.")
    return TensorInfo(from_onnx_type(value.element_type), value.shape)


def numpy_type(dtype: torch.dtype) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(importer.element_type(dtype))
