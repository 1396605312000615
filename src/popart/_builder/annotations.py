"""The Builder's methods that say where and how a node runs."""

from collections.abc import Iterable, Mapping
from typing import Any

from popart._builder.graph import DEFAULT_OPSET, Graph, Names
from popart._builder.methods import FLOAT, INT, STRING, STRINGS, attribute_of
from popart._builder.node_attributes import NodeAttributes
from popart._dialect import names
from popart._enums import CommGroupType, RecomputeType
from popart._errors import popart_exception


class AttributeScope:
    """Annotates the nodes that are added inside it. It can be entered any number of times."""

    def __init__(self, graph: Graph, name: str, value: Any) -> None:
        self._graph, self._name, self._value = graph, name, value
        self._outer: list[dict[str, Any]] = []

    def _merged(self, outer: Any) -> Any:
        return self._value

    def __enter__(self) -> None:
        outer = self._graph.attributes
        self._outer.append(outer)
        value = self._merged(outer.get(self._name))
        if value != []:
            self._graph.attributes = {**outer, self._name: value}

    def __exit__(self, *error: object) -> None:
        self._graph.attributes = self._outer.pop()


class KeyValueScope(AttributeScope):
    """Keys and values alternate in one list. As in the SDK, an outer scope's value wins."""

    def _merged(self, outer: Any) -> list[str]:
        outer = outer or []
        merged = {**self._value, **dict(zip(outer[::2], outer[1::2], strict=True))}
        return [text for pair in sorted(merged.items()) for text in pair]


class NameScope:
    def __init__(self, graph: Graph, name: str) -> None:
        self._graph, self._name = graph, name

    def __enter__(self) -> None:
        self._graph.scopes.append(self._name)

    def __exit__(self, *error: object) -> None:
        self._graph.scopes.pop()


def _index(what: str, value: Any) -> int:
    if INT.convert(value) < 0:
        raise popart_exception(f"A {what} must not be negative, but it is {value}.")
    return INT.convert(value)


class Annotations(NodeAttributes):
    """Most come in two forms: ``with builder.virtualGraph(1):`` for the nodes added inside, and
    ``builder.virtualGraph(outputs, 1)`` for a node that exists."""

    def _annotate(self, name: str, outputs: Any, value: Any, convert: Any) -> Any:
        if isinstance(outputs, str | Iterable):
            return self.addNodeAttribute(name, convert(value), outputs)
        return AttributeScope(self._graph, name, convert(value if outputs is None else outputs))

    def _current(self, name: str, what: str) -> int:
        if name not in self._graph.attributes:
            raise popart_exception(f"{what} not set in current scope.")
        return self._graph.attributes[name]

    def virtualGraph(self, nodeOutputNames: Names | int | None = None, value: int = 0) -> Any:
        """Places nodes on an IPU, when the session's ``virtualGraphMode`` is manual."""
        return self._annotate(
            names.VIRTUAL_GRAPH, nodeOutputNames, value, lambda x: _index("virtual graph", x)
        )

    def pipelineStage(self, nodeOutputNames: Names | int | None = None, value: int = 0) -> Any:
        return self._annotate(
            names.PIPELINE_STAGE, nodeOutputNames, value, lambda x: _index("pipeline stage", x)
        )

    def executionPhase(self, nodeOutputNames: Names | int | None = None, value: int = 0) -> Any:
        return self._annotate(names.EXECUTION_PHASE, nodeOutputNames, value, INT.convert)

    def hasVirtualGraph(self) -> bool:
        return names.VIRTUAL_GRAPH in self._graph.attributes

    def hasPipelineStage(self) -> bool:
        return names.PIPELINE_STAGE in self._graph.attributes

    def hasExecutionPhase(self) -> bool:
        return names.EXECUTION_PHASE in self._graph.attributes

    def getVirtualGraph(self, nodeOutputNames: Names | None = None) -> int:
        if nodeOutputNames is None:
            return self._current(names.VIRTUAL_GRAPH, "Virtual graph")
        return self.getInt64NodeAttribute(names.VIRTUAL_GRAPH, nodeOutputNames)

    def getPipelineStage(self) -> int:
        return self._current(names.PIPELINE_STAGE, "Pipeline stage")

    def getExecutionPhase(self) -> int:
        return self._current(names.EXECUTION_PHASE, "Execution phase")

    def nameScope(self, name: str) -> NameScope:
        """Inside it, the names of new tensors and nodes start with ``name/``."""
        return NameScope(self._graph, STRING.convert(name))

    def getNameScope(self, name: str = "") -> str:
        return self._graph.scoped(name)

    def recomputeOutput(
        self,
        nodeOutputNames: Names | RecomputeType | None = None,
        value: RecomputeType = RecomputeType.Undefined,
    ) -> Any:
        return self._annotate(
            names.RECOMPUTE, nodeOutputNames, value, lambda x: int(RecomputeType(x))
        )

    def recomputeOutputInBackwardPass(
        self,
        nodeOutputName: Names = (),
        value: RecomputeType = RecomputeType.Recompute,
        *,
        nodeOutputNames: Names = (),
    ) -> None:
        self.recomputeOutput(nodeOutputName or nodeOutputNames, value)

    def getRecomputeOutputInBackwardPass(
        self, nodeOutputName: Names = (), *, nodeOutputNames: Names = ()
    ) -> bool:
        return bool(self.getInt64NodeAttribute(names.RECOMPUTE, nodeOutputName or nodeOutputNames))

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        """Copies of the tensors, which automatic recomputation keeps for the backward pass."""
        graph, results = self._graph, []
        marks = [
            attribute_of(names.RECOMPUTE, int(RecomputeType.Checkpoint)),
            attribute_of(names.EXCLUDE_PATTERNS, ["PreUniRepl", "PostNRepl"]),
        ]
        for name in STRINGS.convert(nodeOutputNames):
            version = self._opset_version()
            results += graph.add_node("Identity", [name], 1, marks, "Checkpoint", version=version)
        return results

    def _opset_version(self) -> int:
        return next((g.opsets[""] for g in self._graph.lineage() if "" in g.opsets), DEFAULT_OPSET)

    def outputTensorLocation(self, nodeOutputNames: Any = None, value: Any = None) -> Any:
        def convert(location: Any) -> list[int]:
            if location is None:
                return [0, 0, 0, 0, 0, 0]
            parts = location.storage, location.loadTileSet, location.storageTileSet
            domain = location.shardingDomain
            sharding = location.replicatedTensorSharding, domain.type, domain.replicaGroupSize
            return [int(part) for part in (*parts, *sharding)]

        return self._annotate(names.OUTPUT_LOCATION, nodeOutputNames, value, convert)

    def commGroup(self, type: int = 0, groupSize: int = 0) -> AttributeScope:
        """The group of replicas for the collectives that are added inside it."""
        value = [int(CommGroupType(type)), _index("group size", groupSize)]
        return AttributeScope(self._graph, names.COMM_GROUP, value)

    def setSerializeMatMul(
        self, nodeOutputName: Names, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """Computes a matrix product as ``factor`` smaller ones, in the backward pass too."""
        if mode == "none":
            return
        if mode not in names.SERIAL_AXES:
            raise popart_exception(
                f"Unsupported mat mul serialization mode '{mode}'. Supported modes are "
                "'input_channels', 'reducing_dim', 'output_channels' or 'none'"
            )
        factor = _index("serialisation factor", factor)
        self.addNodeAttribute(names.SERIAL_MODE, mode, nodeOutputName)
        self.addNodeAttribute(names.SERIAL_FACTOR, factor, nodeOutputName)
        self.addNodeAttribute(names.SERIAL_PRECISION, int(keep_precision), nodeOutputName)

    # The rest are hints: checked and stored in the model, with no effect on how it runs.

    def schedulePriority(self, value: float) -> AttributeScope:
        return AttributeScope(self._graph, names.SCHEDULE_PRIORITY, FLOAT.convert(value))

    def outlineAttributes(self, attributes: Mapping[str, Any]) -> KeyValueScope:
        pairs = {str(key): str(value) for key, value in attributes.items()}
        return KeyValueScope(self._graph, names.OUTLINE, pairs)

    def excludePatterns(self, nodeOutputName: Names, patternNames: Iterable[str]) -> None:
        self.addNodeAttribute(names.EXCLUDE_PATTERNS, STRINGS.convert(patternNames), nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: Names, prefs: Mapping[str, float]) -> None:
        keys = sorted(prefs)
        priorities = [FLOAT.convert(prefs[key]) for key in keys]
        self.addNodeAttribute(names.INPLACE_NAMES, STRINGS.convert(keys), nodeOutputName)
        self.addNodeAttribute(names.INPLACE_PRIORITIES, priorities, nodeOutputName)

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        op_type = self._graph.node(nodeOutputName).op_type
        if op_type not in ("Conv", "MatMul"):
            raise popart_exception(
                "Builder::setPartialsType should only be called on operators: Conv, MatMul; but "
                f"was given: {op_type}"
            )
        if STRING.convert(partialsType).lower() not in ("half", "float"):
            raise popart_exception(f"The partials type is 'HALF' or 'FLOAT', not '{partialsType}'.")
        self.addNodeAttribute(names.PARTIALS_TYPE, partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: str) -> str:
        if not self.nodeHasAttribute(names.PARTIALS_TYPE, nodeOutputName):
            return "FLOAT"
        return self.getStringNodeAttribute(names.PARTIALS_TYPE, nodeOutputName)

    def setAvailableMemoryProportion(
        self,
        nodeOutputName: Names = (),
        availableMemoryProportion: float = 0.0,
        *,
        nodeOutputNames: Names = (),
    ) -> None:
        outputs, share = nodeOutputName or nodeOutputNames, FLOAT.convert(availableMemoryProportion)
        if not 0 < share <= 1:
            raise popart_exception("availableMemoryProportion must be in (0,1]")
        if self.nodeHasAttribute(names.AVAILABLE_MEMORY, outputs):
            self.removeNodeAttribute(names.AVAILABLE_MEMORY, outputs)
        self.addNodeAttribute(names.AVAILABLE_MEMORY, share, outputs)

    def setEnableConvDithering(self, nodeOutputName: str, enableConvDithering: bool) -> None:
        if enableConvDithering not in (0, 1):
            raise popart_exception("enableConvDithering must be a bool value")
        if (op_type := self._graph.node(nodeOutputName).op_type) != "Conv":
            raise popart_exception(
                "Builder::setEnableConvDithering should only be called on convolutions but was "
                f"given: {op_type}"
            )
        self.addNodeAttribute(names.CONV_DITHERING, int(enableConvDithering), nodeOutputName)
