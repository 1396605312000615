"""Read a model, and its external data from inside its own folder only."""

import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from tremula.onnx._errors import ExternalDataError, ModelError
from tremula.onnx._structure import all_nodes, subgraphs

Source = onnx.ModelProto | bytes | str | os.PathLike[str]


class Place(NamedTuple):
    """Where a tensor's bytes lie."""

    file: Path
    offset: int
    length: int


def load_model(source: Source) -> onnx.ModelProto:
    """A model from a path or from serialised bytes, with all its data in memory.

    A ModelProto is returned as it is. Operators are checked later, against a dialect.
    """
    if isinstance(source, onnx.ModelProto):
        return source
    if isinstance(source, bytes):
        return _parse(source, "The data")
    return load_with_places(source)[0]


def load_with_places(
    source: bytes | str | os.PathLike[str], trusted: Container[Path] = ()
) -> tuple[onnx.ModelProto, dict[str, Place]]:
    """A model, and where its external tensors were. ``trusted`` files may lie anywhere."""
    if isinstance(source, bytes):
        model, folder = _parse(source, "The data"), None
    else:
        path = Path(source)
        try:
            data = path.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read the ONNX file {str(path)!r}: {error}") from error
        model, folder = _parse(data, f"The file {str(path)!r}"), path.parent
    return model, {
        tensor.name: _read_external(tensor, folder, trusted)
        for tensor in tensors_of(model)
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    }


def _parse(data: bytes, origin: str) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(
            f"{origin} is not a valid ONNX model ({error}). It may be cut short or corrupt."
        ) from error
    if not model.HasField("graph"):
        raise ModelError(f"{origin} is not a valid ONNX model: it has no graph.")
    return model


def tensors_of(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor in a model, and an empty one for each attribute that holds none."""
    graphs = [model.graph]
    attributes = [item for function in model.functions for item in function.attribute_proto]
    for owner in (model.graph, *model.functions):
        for node in all_nodes(owner.node):
            graphs += subgraphs(node)
            attributes += node.attribute
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _read_external(
    tensor: onnx.TensorProto, folder: Path | None, trusted: Container[Path]
) -> Place:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"The external data of tensor {tensor.name!r}, {location!r},"
    try:
        file = Path(os.path.realpath((folder or Path()) / location))
        if file not in trusted and folder is None:
            raise ExternalDataError(
                f"{subject} cannot be found from a model that is given as bytes. Load the model "
                "by its path."
            )
        if file not in trusted and folder and not file.is_relative_to(os.path.realpath(folder)):
            raise ExternalDataError(
                f"{subject} is outside the model's folder. Copy the data into that folder; "
                "a link to another folder is refused too."
            )
        if not file.is_file():
            raise ExternalDataError(f"{subject} is missing or is not a regular file.")
        size = file.stat().st_size
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ExternalDataError(
                f"{subject} has {size} bytes, so {length} cannot be read from offset {offset}."
            )
        with file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
    except (OSError, ValueError, TypeError) as error:
        raise ExternalDataError(f"{subject} cannot be read: {error}") from error
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return Place(file, offset, length)
