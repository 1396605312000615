"""The checks on convolutions, pools and padding that the SDK makes as a node is added."""

from collections.abc import Mapping
from typing import Any

from popart._builder.graph import Graph
from popart._errors import popart_exception


def check_window(graph: Graph, values: Mapping[str, Any]) -> None:
    shape = graph.shape(values["args"][0])
    if shape is None:
        return
    rank = len(shape) - 2
    if rank < 1:
        raise popart_exception("Input tensor has no spatial dimensions")
    for name in ("strides", "dilations", "inDilations"):
        if values.get(name) and len(values[name]) != rank:
            raise popart_exception(
                f"Length of {name} vector {len(values[name])} != number of spatial dimensions "
                f"{rank}"
            )
    for name in ("pads", "outPads"):
        if values.get(name) and len(values[name]) != 2 * rank:
            raise popart_exception(
                f"Padding vector (length {len(values[name])}) does not have 2 values for each "
                f"spatial dimension {rank}"
            )


def check_convolution(graph: Graph, values: Mapping[str, Any]) -> None:
    weights = values["args"][1]
    shape = graph.shape(weights)
    kernel = None if shape is None else list(shape[2:])
    if kernel is not None and (values.get("kernel_shape") or kernel) != kernel:
        raise popart_exception(
            f"kernel_shape, {values['kernel_shape']}, does not match inferred shape from weight "
            f"input '{weights}', {kernel}"
        )
    check_window(graph, values)


def check_padding(graph: Graph, values: Mapping[str, Any]) -> None:
    shape = graph.shape(values["args"][0])
    if shape is not None and "pads" in values and len(values["pads"]) != 2 * len(shape):
        raise popart_exception(
            f"Padding vector (length {len(values['pads'])}) doesn't contain 2 entries per input "
            f"dimension {len(shape)}"
        )
