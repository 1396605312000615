"""What a capture has recorded so far, for front ends that check how a model is written."""

from typing import Any

from torch import Tensor

from tremula._torch.tracing import current_tracer


def use_count(x: Tensor) -> int:
    """How many recorded operators read ``x``."""
    tracer = current_tracer()
    return 0 if tracer is None else len(tracer.node(x).users)


def call_count(op: Any) -> int:
    """How often the ATen overload ``op`` has been recorded."""
    tracer = current_tracer()
    return 0 if tracer is None else len(tracer.graph.find_nodes(op="call_function", target=op))
