"""``popart.Builder``."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from popart._builder import graphcore_opset, onnx_opset
from popart._builder.annotations import Annotations
from popart._builder.files import PathLike, StoredModel
from popart._builder.graph import Graph
from popart._builder.input_settings import InputSettings
from popart._builder.methods import STRINGS, Opset, array_of, attribute_of, debug_name
from popart._dialect import metadata, names
from popart._errors import popart_exception
from popart._tensor_info import ONNX_TYPES, TensorInfo, from_onnx_type
from popart._variables import VariableSettings


class Builder(Annotations):
    """Builds an ONNX model, or adds to one that is given as bytes or by its path.

    >>> builder = Builder()
    >>> x = builder.addInputTensor("FLOAT", [8, 4])
    >>> w = builder.addInitializedInputTensor(np.ones([4, 2], np.float32))
    >>> builder.getTensorShape(builder.aiOnnx.matmul([x, w]))
    [8, 2]

    ``aiOnnx`` is the opset in ``opsets``, or the loaded model's, or that of the first
    ``aiOnnxOpsetN`` used, or else 10.
    """

    def __init__(
        self,
        modelProtoOrFilename: bytes | PathLike | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        source = modelProtoOrFilename
        self._start(Graph(None if source is None else StoredModel.read(source)))
        opsets = opsets or {}
        if opsets.get(names.GRAPHCORE, 1) != 1:
            raise ValueError(
                f"Unsupported or unrecognized ai.graphcore version: {opsets[names.GRAPHCORE]}"
            )
        if "ai.onnx" in opsets:
            self.aiOnnxOpsetVersion(opsets["ai.onnx"])

    def _start(self, graph: Graph, parent: Builder | None = None) -> None:
        self._graph, self._parent = graph, parent
        self._onnx: Opset | None = None
        self.aiGraphcore = self.aiGraphcoreOpset1 = Opset(
            graph, "AiGraphcore", names.GRAPHCORE, 1, graphcore_opset.METHODS
        )

    def aiOnnxOpsetVersion(self, version: int) -> None:
        if version not in onnx_opset.VERSIONS:
            known = onnx_opset.VERSIONS
            raise ValueError(
                f"Unsupported or unrecognized ai.Onnx version: {version}. Use one from "
                f"{known[0]} to {known[-1]}."
            )
        self._onnx = Opset(self._graph, "AiOnnx", "", version, onnx_opset.methods_of("", version))

    def _opset_version(self) -> int:
        if self._onnx:
            return self._onnx.version
        return self._parent._opset_version() if self._parent else super()._opset_version()

    @property
    def aiOnnx(self) -> Opset:
        return self._select(self._opset_version())

    def _select(self, version: int) -> Opset:
        if self._onnx is None:
            self.aiOnnxOpsetVersion(version)
        assert self._onnx is not None
        if self._onnx.version != version:
            raise RuntimeError(
                f"Invalid opset 'aiOnnxOpset{version}' selected. Opset for domain ai.onnx "
                f"already defined as {self._onnx.version}"
            )
        return self._onnx

    def __getattr__(self, name: str) -> Opset:
        match = re.fullmatch(r"aiOnnxOpset(\d+)", name)
        if not match or int(match[1]) not in onnx_opset.VERSIONS:
            raise AttributeError(f"'Builder' object has no attribute '{name}'")
        return self._select(int(match[1]))

    def createSubgraphBuilder(self) -> Builder:
        """A builder for the body of a call, branch or loop. It sees this one's tensors."""
        child = Builder.__new__(Builder)
        child._start(Graph(parent=self._graph), self)
        return child

    def setGraphName(self, name: str) -> None:
        self._graph.proto.name = name or self._graph.proto.name

    def addInputTensor(self, *args: Any, **kwargs: Any) -> str:
        """``(tensorInfo, [settings], [debugContext])``, or with ``dataType, shape`` first."""
        keys = ("tensorInfo", "dataType", "shape", "settings", "debugContext")
        values = [*args, *(kwargs.pop(key) for key in keys if key in kwargs)]
        if len(values) > 1 and not isinstance(values[0], TensorInfo):
            values[:2] = [TensorInfo(*values[:2])]
        if len(values) < 2 or not isinstance(values[1], InputSettings):
            values.insert(1, InputSettings())
        if kwargs or len(values) > 3 or not isinstance(values[0], TensorInfo):
            raise TypeError(
                "addInputTensor(): incompatible function arguments. Give a TensorInfo, or a type "
                "and a shape; then, optionally, InputSettings and a name."
            )
        info, settings, context = values[0], values[1], (*values, "")[2]
        name = self._graph.fresh(debug_name(context) or "input")
        self._graph.add_input(name, ONNX_TYPES[info.dataType()], info.shape())
        metadata.record_input(
            self._graph.root.model,
            name,
            settings.tileSet(),
            settings.exchangeStrategy(),
            settings.replicatedStreamMode(),
        )
        return name

    def addUntypedInputTensor(self, debugContext: Any = "") -> str:
        """A subgraph's input, which takes its type and shape from the caller."""
        if not self._graph.parent:
            raise popart_exception(
                "Can not add untyped tensors to the top-level graph. Use addInputTensor instead."
            )
        name = self._graph.fresh(debug_name(debugContext) or "input")
        self._graph.add_input(name)
        return name

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        if self._graph.owner(tensorId) is self._graph:
            raise popart_exception(
                f"Failed to add unrecognised Tensor {tensorId} from higher scope: it belongs to "
                "this graph."
            )
        self._graph.add_outer_input(tensorId)

    def addInitializedInputTensor(
        self, initVal: Any, variableSettings: Any = None, debugContext: Any = ""
    ) -> str:
        """A weight. The name may come second when there are no VariableSettings."""
        if variableSettings is not None and not isinstance(variableSettings, VariableSettings):
            variableSettings, debugContext = None, variableSettings
        array = array_of(initVal)
        TensorInfo(array)  # Refuses the types that PopART does not have.
        name = self._graph.fresh(debug_name(debugContext) or "init_input")
        self._graph.add_initializer(name, array)
        if variableSettings is not None:
            metadata.record_variable(self._graph.root.model, name, variableSettings)
            if replicas := metadata.replication_factor(self._graph.root.model):
                shape = variableSettings.shapeOnReplica(array.shape, replicas, name)
                self._graph.redeclare(name, shape, array.dtype)
        return name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """Lets shape inference leave out a later weight's leading axis of replica groups."""
        metadata.record(self._graph.root.model, names.REPLICATION_FACTOR, replicationFactor)

    def addOutputTensor(self, outputName: str) -> None:
        self._graph.add_output(outputName)

    def reshape_const(
        self, aiOnnx: Opset, args: Sequence[str], shape: Iterable[int], debugContext: str = ""
    ) -> str:
        """A Reshape, together with the Constant that holds its shape."""
        sizes = np.array(shape).astype(np.int64)
        target = aiOnnx.constant(sizes, debugContext=debug_name(debugContext) + "_const")
        return aiOnnx.reshape([args[0], target], debugContext=debugContext)

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """Any node. It runs if it is a standard operator, or a local function of the model."""
        domain = "" if domain == "ai.onnx" else domain
        version = self._graph.opsets.get(domain, opVersion) if domain else self.aiOnnx.version
        protos = [attribute_of(key, value) for key, value in attributes.items()]
        return self._graph.add_node(
            opName,
            STRINGS.convert(inputs),
            numOutputs,
            protos,
            name,
            domain=domain,
            version=version,
        )

    def getInputTensorIds(self) -> list[str]:
        return [info.name for info in self._graph.proto.input]

    def getOutputTensorIds(self) -> list[str]:
        return [info.name for info in self._graph.proto.output]

    def getValueTensorIds(self) -> list[str]:
        return [name for node in self._graph.proto.node for name in node.output if name]

    def getTrainableTensorIds(self) -> list[str]:
        return [tensor.name for tensor in self._graph.proto.initializer]

    def isInitializer(self, id: str) -> bool:
        return id in self.getTrainableTensorIds()

    def getTensorShape(self, id: str) -> list[int]:
        """A symbolic size is 0."""
        return [dim.dim_value for dim in self._graph.described(id, "shape").shape.dim]

    def getTensorDtypeString(self, id: str) -> str:
        kind = from_onnx_type(self._graph.described(id, "type").elem_type)
        return TensorInfo(kind, ()).data_type_lcase()

    def getModelProto(self) -> bytes:
        return self._finished().serialize()

    def saveModelProto(self, filename: PathLike) -> None:
        self._finished().save(filename)

    def saveInitializersExternally(self, ids: Iterable[str], filename: PathLike) -> None:
        self._graph.stored.externalize(STRINGS.convert(ids), filename)

    def _finished(self) -> StoredModel:
        self._graph.import_opset("", self._opset_version())
        return self._graph.stored
