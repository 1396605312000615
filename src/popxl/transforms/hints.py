"""Transforms that tune an IPU's transfers and memory. Results do not depend on them."""

import contextlib
from collections.abc import Iterator

from popart._internal import ir as _ir
from popart._internal.ir.op import TransferOp
from popxl.context import gcg, in_sequence, io_tiles
from popxl.graph import Graph


def decompose_sum(graph: Graph) -> Graph:
    """``autodiff`` already adds gradients two at a time, as soon as they exist."""
    return graph


@contextlib.contextmanager
def merge_exchange() -> Iterator[None]:
    """On an IPU, the transfers inside become one."""
    gcg()
    yield


@contextlib.contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """The transfers inside are on the IO tiles, and unordered.

    ``verify_overlap`` refuses what an IPU could not run as one transfer.
    """
    graph, added = gcg(), list[_ir.Op]()
    handle = graph.register_op_created_hook(added.append)
    try:
        with io_tiles(), in_sequence(False):
            yield
    finally:
        graph.remove_op_created_hook(handle)
    added = [op for op in added if op.opType() != "Init"]
    for op in added if verify_overlap and len(added) > 1 else ():
        if not isinstance(op, TransferOp) or any(t.producer in added for t in op.inputs.values()):
            raise RuntimeError(
                f"{op.opType()} cannot join the other transfers of `io_tile_exchange`. Move it "
                "out, or pass verify_overlap=False."
            )
