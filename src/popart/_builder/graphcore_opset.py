"""``builder.aiGraphcore``: the methods that add the ``ai.graphcore`` operators."""

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from onnx import AttributeProto

from popart._builder.graph import Graph
from popart._builder.methods import (
    ARGS,
    DEBUG,
    FLOAT,
    FLOATS,
    GRAPH,
    INT,
    INTS,
    MOST_OUTPUTS,
    NUM_OUTPUTS,
    STRING,
    STRINGS,
    TYPE_NAME,
    Kind,
    Method,
    Parameter,
    list_of,
)
from popart._builder.windows import check_convolution
from popart._dialect import names
from popart._enums import CollectiveOperator, ReductionType, ScatterReduction
from popart._errors import popart_exception
from popart._variables import CommGroup

Values = dict[str, Any]


def _member(kind: type[enum.Enum], spell: Callable[[Any], Any], stored: Any) -> Kind:
    def convert(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{value!r} is not a {kind.__name__}")
        return spell(value)

    return Kind(kind.__name__, convert, stored)


def _comm_group(group: Any) -> list[int]:
    if not isinstance(group, CommGroup):
        raise TypeError(f"{group!r} is not a CommGroup")
    return [int(group.type), group.replicaGroupSize]


_CHARACTER = Kind("str", ord, AttributeProto.INT)
_LOSS = _member(ReductionType, lambda x: x.name.replace("NoReduction", "None"), STRING.stored)
_SCATTER = _member(
    ScatterReduction, lambda x: x.name.replace("NoReduction", "None").lower(), STRING.stored
)
_REDUCTION = Parameter("reduction", _LOSS, ReductionType.Mean)
_EPSILON = Parameter("epsilon", FLOAT, 1e-5)
_WINDOW = Parameter("axes", INTS), Parameter("sizes", INTS)
_NO_OVERLAP = Parameter("noOverlap", INT, 0)
_COLLECTIVE = (
    Parameter(
        "collectiveOperator",
        _member(CollectiveOperator, int, INT.stored),
        None,
        names.COLLECTIVE_OPERATOR,
    ),
    Parameter("commGroup", Kind("CommGroup", _comm_group, INTS.stored), None, names.COMM_GROUP),
)
_SCATTER_REDUCE = (
    Parameter("axis_size", INT),
    Parameter("axis", INT, -1),
    Parameter("reduction", _SCATTER, ScatterReduction.Sum),
)
_GROUP_SIZE = Parameter("group_size", INT, 1)
_INDEX_BROADCAST = Parameter("enable_index_broadcast", INT, 1)
_PER_AXIS = ("dilations", "inDilations", "pads", "outPads", "strides")


def _op(op_type: str, *parameters: Parameter, inputs: Any = 1, **options: Any) -> Method:
    limits = (inputs, inputs) if isinstance(inputs, int) else inputs
    return Method(op_type, [ARGS, *parameters, DEBUG], limits, **options)


def _check_call(graph: Graph, values: Values) -> None:
    callee = values["callee"]
    for what, given, expected in (
        ("input", len(values["args"]), len(callee.input)),
        ("output", values["num_outputs"], len(callee.output)),
    ):
        if given != expected:
            raise popart_exception(
                f"For CallOp '{values[DEBUG.name]}', number of {what}s ({given}) does not match "
                f"that of the callee subgraph ({expected})"
            )


def _check_variable(graph: Graph, values: Values) -> None:
    name = values["args"][0]
    if all(tensor.name != name for tensor in graph.owner(name).proto.initializer):
        raise popart_exception("The first arg of copyvarupdate should be an initalised tensor.")


def _optional_batch_axis(graph: Graph, values: Values) -> None:
    if isinstance(values["batch_axis"], str):
        values[DEBUG.name], values["batch_axis"] = values["batch_axis"], -1


def _flatten_convolutions(graph: Graph, values: Values) -> None:
    """Checks each convolution, then joins their inputs and their settings end to end."""
    groups, subject = values["args"], f"MultiConvOp '{values[DEBUG.name]}'"
    if any(len(group) < 2 for group in groups):
        raise popart_exception(
            f"Each convolution of {subject} must have at least two inputs - data and weights"
        )
    if any(len(group) > 3 for group in groups):
        raise popart_exception(
            f"Each convolution of {subject} can have at most three inputs - data, weights, and bias"
        )
    for name in (*_PER_AXIS, "availableMemoryProportions", "partialsTypes", "enableConvDithering"):
        if values[name] and len(values[name]) != len(groups):
            raise popart_exception(
                f"For {subject}, number of {name} parameter sets ({len(values[name])}) does not "
                f"match the number of input sets ({len(groups)})"
            )
    for index, group in enumerate(groups):
        own = {name: values[name][index] for name in _PER_AXIS if values[name]}
        check_convolution(graph, {"args": group, **own})
    for name in _PER_AXIS:
        values[name] = [number for part in values[name] for number in part]
    values["args"] = [name for group in groups for name in (*group, "")[:3]]
    values["num_outputs"] = values["numConvs"] = len(groups)


_UNARY = "BitwiseNot Detach Expm1 Gelu GeluErf Log1p NearbyInt Nop Round Swish"
_BINARY = "Atan2 BitwiseAnd BitwiseOr BitwiseXnor BitwiseXor Fmod Remainder"
_CTC = _op(
    "Ctc",
    _REDUCTION,
    Parameter("blank", INT, 0),
    Parameter("outDataType", TYPE_NAME, "UNDEFINED"),
    Parameter("zeroInfinity", INT, False),
    inputs=4,
    outputs=2,
)

METHODS: dict[str, Method] = {
    **{name.lower(): _op(name) for name in _UNARY.split()},
    **{name.lower(): _op(name, inputs=2) for name in _BINARY.split()},
    "abort": Method("Abort", [replace(ARGS, default=()), DEBUG], (0, 1), outputs=0),
    "batchnormalization": _op(
        "BatchNormalization",
        NUM_OUTPUTS,
        _EPSILON,
        Parameter("momentum", FLOAT, 0.9),
        inputs=5,
        outputs=5,
    ),
    "bucketize": _op("Bucketize", Parameter("right", INT, 0), inputs=2),
    "call": _op(
        "Call",
        NUM_OUTPUTS,
        Parameter("callee", GRAPH),
        inputs=(0, None),
        outputs=MOST_OUTPUTS,
        prepare=_check_call,
    ),
    "copyvarupdate": _op("CopyVarUpdate", inputs=2, prepare=_check_variable),
    "ctcbeamsearchdecoder": _op(
        "CtcBeamSearchDecoder",
        Parameter("blank", INT, 0),
        Parameter("beam_width", INT, 100),
        Parameter("top_paths", INT, 1),
        inputs=2,
        outputs=3,
    ),
    "_ctcloss": _CTC,
    "ctcloss": replace(_CTC, returns_first=True),
    "depthtospace": _op(
        "DepthToSpace", Parameter("blocksize", INT), Parameter("mode", STRING, "DCR")
    ),
    "dynamicadd": _op("DynamicAdd", *_WINDOW, inputs=3),
    "dynamicslice": _op("DynamicSlice", *_WINDOW, _NO_OVERLAP, inputs=(2, 3)),
    "dynamicupdate": _op("DynamicUpdate", *_WINDOW, _NO_OVERLAP, inputs=3),
    "dynamiczero": _op("DynamicZero", *_WINDOW, inputs=2),
    "groupedgather": _op("GroupedGather", Parameter("axis", INT, 0), _GROUP_SIZE, inputs=2),
    "groupedscatterreduce": _op(
        "ScatterReduce", *_SCATTER_REDUCE, _GROUP_SIZE, _INDEX_BROADCAST, inputs=(2, 3)
    ),
    "groupnormalization": _op(
        "GroupNormalization", Parameter("num_groups", INT), _EPSILON, inputs=3, outputs=3
    ),
    "identityloss": _op("IdentityLoss", _REDUCTION),
    "incrementmod": _op("IncrementMod", Parameter("increment", FLOAT), Parameter("modulus", FLOAT)),
    "init": Method(
        "Init",
        [
            Parameter("shape", INTS),
            Parameter("data_type", INT),
            Parameter("init_type", INT),
            Parameter(
                "batch_axis",
                replace(INT, convert=lambda x: x if isinstance(x, str) else INT.convert(x)),
                -1,
            ),
            DEBUG,
        ],
        (0, 0),
        prepare=_optional_batch_axis,
    ),
    "l1loss": _op("L1", Parameter("lambda", FLOAT), _REDUCTION),
    "lstm": _op(
        "LSTM",
        Parameter("outputFullSequence", INT, 1, "output_full_sequence"),
        inputs=(2, 5),
        outputs=2,
    ),
    "multiconv": Method(
        "MultiConv",
        [
            Parameter("args", list_of(STRINGS)),
            *(Parameter(name, list_of(INTS, INTS.stored), ()) for name in _PER_AXIS),
            Parameter("availableMemoryProportions", FLOATS, (), names.AVAILABLE_MEMORY),
            Parameter("partialsTypes", STRINGS, (), names.PARTIALS_TYPE),
            Parameter("planType", STRING, None),
            Parameter("perConvReservedTiles", INT, None),
            Parameter("cycleBackOff", FLOAT, None),
            Parameter("enableConvDithering", INTS, (), names.CONV_DITHERING),
            DEBUG,
            Parameter("numConvs", INT, None, keyword_only=True),
        ],
        (1, None),
        MOST_OUTPUTS,
        _flatten_convolutions,
    ),
    "nllloss": _op(
        "Nll",
        _REDUCTION,
        Parameter("ignoreIndex", INT, None),
        Parameter("inputIsLogProbability", INT, False),
        inputs=2,
    ),
    "normalize_image": _op("NormalizeImage", Parameter("scale", FLOAT, 1.0), inputs=3),
    "packedDataBlock": _op(
        "PackedDataBlock",
        Parameter("maxSequenceLengths", INTS),
        Parameter("resultSize", INT),
        Parameter("callbackBatchSize", INT),
        Parameter("callback", GRAPH),
        inputs=(5, None),
    ),
    "printtensor": Method(
        "PrintTensor",
        [
            ARGS,
            Parameter("print_gradient", INT, 1),
            DEBUG,
            Parameter("title", STRING, ""),
            Parameter("summariseThreshold", INT, 1000),
            Parameter("edgeItems", INT, 3),
            Parameter("maxLineWidth", INT, 75),
            Parameter("digits", INT, 8),
            Parameter("floatFormat", INT, 0),
            Parameter("separator", _CHARACTER, " "),
            Parameter("openBracket", _CHARACTER, "["),
            Parameter("closeBracket", _CHARACTER, "]"),
        ],
    ),
    "reducemedian": _op(
        "ReduceMedian",
        Parameter("axes", INTS, None, keeps_empty=True),
        Parameter("keepdims", INT, 1),
        outputs=2,
    ),
    "replicatedallreduce": _op("ReplicatedAllReduce", *_COLLECTIVE),
    "replicatedreducescatter": _op("ReplicatedReduceScatter", *_COLLECTIVE),
    "reshape": Method(
        "Reshape",
        [
            Parameter("args", Kind("str", lambda name: [STRING.convert(name)])),
            Parameter("shape", INTS),
            DEBUG,
        ],
    ),
    "reverse": _op("Reverse", Parameter("dimensions", INTS)),
    "scale": _op("Scale", Parameter("scale", FLOAT)),
    "scaledadd": _op(
        "ScaledAdd", Parameter("scale0", FLOAT, 1.0), Parameter("scale1", FLOAT, 1.0), inputs=(2, 4)
    ),
    "scatterreduce": _op("ScatterReduce", *_SCATTER_REDUCE, _INDEX_BROADCAST, inputs=(2, 3)),
    "sequenceslice": _op("SequenceSlice", Parameter("zeroUnused", INT, 0), inputs=5),
    "shapeddropout": _op("ShapedDropout", Parameter("shape", INTS), Parameter("ratio", FLOAT, 0.5)),
    "slice": _op(
        "Slice", Parameter("ends", INTS), Parameter("starts", INTS), Parameter("axes", INTS, ())
    ),
    "sort": _op(
        "Sort",
        Parameter("axis", INT, -1),
        Parameter("descending", INT, 0),
        Parameter("stable", INT, 0),
        outputs=2,
    ),
    "splinebasis": _op("SplineBasis", Parameter("degree", INT), inputs=3, outputs=2),
    "splineweighting": _op("SplineWeighting", inputs=4),
    "subsample": _op("Subsample", Parameter("strides", INTS)),
    "tensorremap": _op("TensorRemap", Parameter("remap_type", INT, 0), inputs=(1, 2)),
}
