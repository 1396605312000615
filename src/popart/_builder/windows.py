"""The checks on convolutions, pools and padding that the SDK makes as a node is added."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from popart._builder.graph import Graph
from popart._dialect.table import spelled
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
            f"kernel_shape, {spelled(values['kernel_shape'])}, does not match inferred shape from "
            f"weight input '{weights}', {spelled(kernel)}"
        )
    check_window(graph, values)
    image = graph.shape(values["args"][0])
    if kernel and image and len(image) == len(kernel) + 2:
        _check_fit(image[2:], kernel, values)


def _check_fit(sizes: Sequence[int], kernel: Sequence[int], values: Mapping[str, Any]) -> None:
    if str(values.get("auto_pad")).startswith("SAME") or values.get("inDilations"):
        return
    pads = np.reshape(values.get("pads") or [0, 0] * len(sizes), (2, -1)).sum(0)
    spans = np.subtract(kernel, 1) * (values.get("dilations") or 1) + 1
    counts = (sizes + pads - spans) // np.maximum(values.get("strides") or 1, 1) + 1
    if counts.min() < 0:
        raise popart_exception(
            "Window parameter values combine to give invalid spatial output shape: "
            + spelled(counts)
        )


def check_padding(graph: Graph, values: Mapping[str, Any]) -> None:
    shape = graph.shape(values["args"][0])
    if shape is not None and "pads" in values and len(values["pads"]) != 2 * len(shape):
        raise popart_exception(
            f"Padding vector (length {len(values['pads'])}) doesn't contain 2 entries per input "
            f"dimension {len(shape)}"
        )
