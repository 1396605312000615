"""Operators that move tensors: to and from the host, remote buffers, IPUs and tiles."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from popart._internal import ir as _ir
from popart._internal.ir.base import Meaning
from popart._internal.types import FLOAT8, carrier, decoded
from popxl import dtypes
from popxl.context import gcg
from popxl.ops.utils import add_op, choice, emit, results_of
from popxl.tensor import Tensor, constant
from tremula.ops.printing import Format

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.remote_buffer import RemoteBuffer
    from popxl.streams import DeviceToHostStream, HostToDeviceStream


def _same(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return x


def with_meta_shape(t: Tensor, meta_shape: Iterable[int] | None) -> Tensor:
    op, info = t._pb_tensor.producer, t._pb_tensor.info
    info.set(info.dataType(), metaShape=meta_shape or ())
    if op is not None:
        op.results[0].set(info.dataType(), metaShape=meta_shape or ())
    return t


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: str = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """A new tensor each time the graph runs. It holds zeros, even if they may be "undef"."""
    choice("init_type", init_type, dict.fromkeys(("zero", "undef")))
    zeros = functools.partial(torch.zeros, [*map(int, shape)], dtype=carrier(dtype._pb_dtype))
    return with_meta_shape(emit("Init", zeros, {}, dtype, name or "t", moves=True), meta_shape)


def _transfer(kind: str, table: object, name: str | None, **inputs: Tensor) -> list[Tensor]:
    settings: dict[str, Any] = {"names": [name]} if name else {"types": []}
    op = add_op(kind, _same, inputs, apart=True, in_place=kind.endswith("Inplace"), **settings)
    op.table = table
    return results_of(op)


def _stream(stream: Any, kind: str) -> _ir.Tensor:
    if type(stream).__name__ != kind or stream._stream_tensor.ir is not gcg().ir:
        raise TypeError(f"Expected a {kind} of the current Ir, not {stream}.")
    return stream._stream_tensor._pb_tensor


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """The stream's next item. After the last comes the first again."""
    stream = _stream(h2d_stream, "HostToDeviceStream")
    name = name or stream.name
    target = init(h2d_stream.shape, h2d_stream.dtype, f"{name}_init", "undef")
    return _transfer("HostLoad", stream, f"{name}_hostload", t=target)[0]


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Give the stream its next item."""
    stream = _stream(d2h_stream, "DeviceToHostStream")
    for what in ("dtype", "shape"):
        if (own := getattr(d2h_stream, what)) != (given := getattr(t, what, own)):
            raise ValueError(f"The {what} of stream {stream.id}, {own}, does not match {given}.")
    _transfer("HostStore", stream, None, t=t)


def _offset(offset: int | Tensor) -> Tensor:
    tensor = offset if isinstance(offset, Tensor) else constant(offset, dtypes.uint32, "offset")
    if tensor.nelms != 1 or not tensor.dtype.is_int:
        raise ValueError(f"An offset is one integer, not {tensor}.")
    return tensor


def remote_load(
    remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None
) -> Tensor:
    """A copy of the entry at ``offset``."""
    at, name = _offset(offset), name or f"id_{remote_buffer.remote_buffer_id}"
    form = remote_buffer.tensor_shape, remote_buffer.tensor_dtype
    target = init(*form, f"{name}_remote_load", "undef", remote_buffer.meta_shape)
    table = remote_buffer._pb_buffer
    return _transfer("RemoteLoad", table, f"{name}_remote_loaded", t=target, offset=at)[0]


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Overwrite ``t`` with the entry at ``offset``."""
    remote_buffer.validate_tensor_matches_buffer(t)
    table, at = remote_buffer._pb_buffer, _offset(offset)
    loaded = _transfer("RemoteLoadInplace", table, "remote_load_inplace_out", t=t, offset=at)[0]
    return with_meta_shape(loaded, remote_buffer.meta_shape)


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    remote_buffer.validate_tensor_matches_buffer(t)
    _transfer("RemoteStore", remote_buffer._pb_buffer, None, t=t, offset=_offset(offset))


def remote_code_load(graph: Graph, destination: str) -> None:
    """A hint: an IPU fetches the graph's code only now."""
    if graph is gcg():
        raise ValueError("The remote_code_load op cannot load the code for the graph it is in.")
    if destination != "executable":
        raise NotImplementedError(f'The destination must be "executable", not {destination!r}.')
    add_op("RemoteCodeLoad", lambda: (), {}, [])


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """``t`` on another IPU of the same replica."""
    source = t._pb_tensor.likely_place()[0] if source is None else source
    if source is None:
        raise ValueError(f"Could not infer the ipu of {t}. Please specify `source`.")
    op = add_op("IpuCopy", _same, {"t": t}, names=[f"{t.name}_c{destination}"], moves=True)
    op.placed(vgraphId=destination).source = source
    return results_of(op)[0]


def io_tile_copy(t: Tensor) -> Tensor:
    """From the compute tiles to the IO tiles, or back."""
    ipu, tiles = t._pb_tensor.likely_place()
    op = add_op("IoTileCopy", _same, {"t": t}, names=[f"{t.name}_iotilecopy"], moves=True)
    if ipu is not None:
        op.placed(vgraphId=ipu)
    if tiles is not None:
        op.placed(tileSet=_ir.TileSet.IO if tiles is _ir.TileSet.Compute else _ir.TileSet.Compute)
    return results_of(op)[0]


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Print ``t`` to standard error on each replica, or its gradient, or both. Returns a copy."""
    if any(len(mark) != 1 for mark in (separator, open_bracket, close_bracket)):
        raise ValueError("The separator and the brackets must each be 1 character exactly.")
    notation = choice(
        "float_format", float_format, {n: n for n in ("auto", "fixed", "scientific", "none")}
    )
    limits = summarise_threshold, edge_items, max_line_width, digits
    layout = Format(*limits, notation, separator, (open_bracket, close_bracket))
    heading, kind = f"print_{t.name}" if title is None else title, t.dtype._pb_dtype

    def show(suffix: str, x: torch.Tensor) -> None:
        text = layout.render(decoded(x, kind) if kind in FLOAT8 else x)
        print(f"{heading}{suffix}: {text}", file=sys.stderr, flush=True)

    effect = functools.partial(show, "") if print_self else None
    gradient = (
        Meaning(_same, effect=functools.partial(show, "_gradient")) if print_gradient else None
    )
    return emit("PrintTensor", _same, {"t": t}, effect=effect, gradient=gradient, moves=True)
