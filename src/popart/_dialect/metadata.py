"""What a model says about its inputs and weights, besides their types."""

import onnx

from popart._dialect import names
from popart._enums import (
    CommGroupType,
    ExchangeStrategy,
    ReplicatedStreamMode,
    TileSet,
    VariableRetrievalMode,
)
from popart._errors import popart_exception
from popart._variables import CommGroup, VariableSettings
from tremula.onnx import all_nodes


def record(model: onnx.ModelProto, key: str, value: int) -> None:
    model.metadata_props.add(key=key, value=str(int(value)))


def _entries(model: onnx.ModelProto, prefix: str) -> dict[str, int]:
    """The numbers whose keys start with ``prefix``, by the rest of the key."""
    found = {}
    for entry in model.metadata_props:
        if entry.key.startswith(prefix):
            if not entry.value.isdecimal():
                raise popart_exception(
                    f"The model's metadata {entry.key!r} must be a number, not {entry.value!r}."
                )
            found[entry.key.removeprefix(prefix)] = int(entry.value)
    return found


def replication_factor(model: onnx.ModelProto) -> int | None:
    return _entries(model, names.REPLICATION_FACTOR).get("")


def record_input(
    model: onnx.ModelProto,
    name: str,
    tiles: TileSet,
    strategy: ExchangeStrategy,
    mode: ReplicatedStreamMode,
) -> None:
    for key, value, default in (
        (names.TILE_SET, tiles, TileSet.Compute),
        (names.EXCHANGE_STRATEGY, strategy, ExchangeStrategy.JustInTime),
        (names.STREAM_MODE, mode, ReplicatedStreamMode.Replicate),
    ):
        if value != default:
            record(model, f"{key}/{name}", value)


def broadcast_inputs(model: onnx.ModelProto) -> set[str]:
    """The inputs of which all replicas get the same data."""
    modes = _entries(model, names.STREAM_MODE + "/")
    return {name for name, mode in modes.items() if mode == ReplicatedStreamMode.Broadcast}


def record_variable(model: onnx.ModelProto, name: str, settings: VariableSettings) -> None:
    group = settings.getSharedVariableDomain()
    record(model, f"{names.GROUP_TYPE}/{name}", group.type)
    record(model, f"{names.GROUP_SIZE}/{name}", group.replicaGroupSize)
    record(model, f"{names.RETRIEVAL_MODE}/{name}", settings.getRetrievalMode())


def variable_settings(model: onnx.ModelProto) -> dict[str, VariableSettings]:
    """The settings of those weights that have any but the default."""
    sizes = _entries(model, names.GROUP_SIZE + "/")
    modes = _entries(model, names.RETRIEVAL_MODE + "/")
    found = {}
    for name, kind in _entries(model, names.GROUP_TYPE + "/").items():
        try:
            group = CommGroup(CommGroupType(kind), sizes.get(name, 0))
            settings = VariableSettings(group, VariableRetrievalMode(modes.get(name, 0)))
        except ValueError as error:
            raise popart_exception(f"Weight {name!r} has invalid settings: {error}.") from error
        if settings != VariableSettings():
            found[name] = settings
    return found


def written_state(model: onnx.ModelProto) -> set[str]:
    """The initializers that no optimiser may update: running statistics and copied variables."""
    nodes = list(all_nodes(model.graph.node))
    sources: dict[str, list[str]] = {}
    for node in nodes:
        if node.op_type in ("Detach", "Identity") and node.input and node.output:
            sources[node.output[0]] = [node.input[0]]
        for attribute in node.attribute if node.op_type == "Call" else ():
            for formal, actual in zip(attribute.g.input, node.input, strict=False):
                sources.setdefault(formal.name, []).append(actual)
    positions = {"BatchNormalization": slice(3, 5), "CopyVarUpdate": slice(1)}
    pending = [name for n in nodes for name in n.input[positions.get(n.op_type, slice(0))]]
    found: set[str] = set()
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += sources.get(name, ())
    return found.intersection(tensor.name for tensor in model.graph.initializer)
