"""The names under which PopART stores its annotations in an ONNX model."""

from typing import Literal

GRAPHCORE = "ai.graphcore"
TUTORIAL = "custom.ops"
"""The domain of the C++ operator that the SDK's tutorial builds."""

# Attributes of nodes.
VIRTUAL_GRAPH = "__ipu_number"
PIPELINE_STAGE = "__pipeline_stage"
EXECUTION_PHASE = "__execution_phase"
RECOMPUTE = "__recompute_output_in_backward_pass"
OUTPUT_LOCATION = "__output_tensor_location"
SERIAL_MODE = "__serialize_matmul_mode"
SERIAL_FACTOR = "__serialize_matmul_factor"
SERIAL_PRECISION = "__serialize_matmul_precision"
COLLECTIVE_OPERATOR = "__collectiveOperator"
COMM_GROUP = "__collectiveCommGroup"
AVAILABLE_MEMORY = "__available_memory"
CONV_DITHERING = "__enable_conv_dithering"
EXCLUDE_PATTERNS = "__exclude_patterns"
INPLACE_NAMES = "__inplace_op_names"
INPLACE_PRIORITIES = "__inplace_op_priorities"
OUTLINE = "__outline"
PARTIALS_TYPE = "__partials_type"
SCHEDULE_PRIORITY = "__schedule_priority"

# Keys of the model's metadata. All but the first are followed by a slash and a tensor's name.
REPLICATION_FACTOR = "__replicationFactor"
TILE_SET = "__tile_set"
EXCHANGE_STRATEGY = "__exchange_strategy"
STREAM_MODE = "__replicated_stream_mode"
GROUP_TYPE = "__comm_group_type"
GROUP_SIZE = "__comm_group_size"
RETRIEVAL_MODE = "__variable_settings"

SERIAL_AXES: dict[str, Literal["rows", "inner", "columns"]] = {
    "input_channels": "rows",
    "reducing_dim": "inner",
    "output_channels": "columns",
}
