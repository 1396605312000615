"""Read a model, and its external data from inside its own folder only."""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from tremula.onnx._errors import ExternalDataError, ModelError, raise_together
from tremula.onnx._packed import unpacked
from tremula.onnx._structure import tensors_of

Source = onnx.ModelProto | bytes | str | os.PathLike[str]
_MOST_NAMES = 20
"""Tensors that are listed for one fault of one data file."""


class Place(NamedTuple):
    """Where a tensor's bytes lie."""

    file: Path
    offset: int
    length: int


def load_model(source: Source) -> onnx.ModelProto:
    """A model from a path or from serialised bytes, with all its data in memory.

    A ModelProto is never changed. Operators are checked later, against a dialect.
    """
    if isinstance(source, onnx.ModelProto):
        return unpacked(source)
    if isinstance(source, bytes):
        return _parse(source, "The data")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Expected a path, bytes or a ModelProto, not {type(source).__name__}.")
    return load_with_places(source)[0]


def load_with_places(
    source: bytes | str | os.PathLike[str], trusted: Container[Path] = ()
) -> tuple[onnx.ModelProto, dict[str, Place]]:
    """A model, and where its external tensors were. ``trusted`` files may lie anywhere."""
    if isinstance(source, bytes):
        model, path = _parse(source, "The data"), None
    else:
        path = Path(source)
        try:
            data = path.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read the ONNX file {str(path)!r}: {error}") from error
        model = _parse(data, f"The file {str(path)!r}")
    places, faults = {}, dict[tuple[str, str], list[str]]()
    for tensor in tensors_of(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            try:
                places[tensor.name] = _read_external(tensor, entries, path, trusted)
            except ExternalDataError as error:
                fault = entries.get("location", ""), error.message
                faults.setdefault(fault, []).append(tensor.name)
    raise_together(_data_error(*fault, *names) for fault, names in faults.items())
    return model, places


def _data_error(location: str, reason: str, first: str, *others: str) -> ExternalDataError:
    message = f"The external data of tensor {first!r}, {location!r}, {reason}"
    if others:
        names = ", ".join(map(repr, others[:_MOST_NAMES])) + ", ..." * (len(others) > _MOST_NAMES)
        message += f"\n  The same holds for {len(others):,} more: {names}"
    return ExternalDataError(message)


def without_data(model: onnx.ModelProto, names: Container[str]) -> onnx.ModelProto:
    """A copy in which these initializers are empty. Clearing a field would free no memory."""

    def fields(proto: Any, omitted: str) -> dict[str, Any]:
        return {field.name: item for field, item in proto.ListFields() if field.name != omitted}

    try:
        copy = onnx.ModelProto(**fields(model, "graph"))
        copy.graph.CopyFrom(onnx.GraphProto(**fields(model.graph, "initializer")))
        for tensor in model.graph.initializer:
            if tensor.name in names:
                copy.graph.initializer.add(
                    name=tensor.name, data_type=tensor.data_type, dims=tensor.dims
                )
            else:
                copy.graph.initializer.add().CopyFrom(tensor)
    except UnicodeDecodeError as error:
        raise ModelError(f"The model is corrupt: the name {error.object!r} is not text.") from error
    return copy


def _parse(data: bytes, origin: str) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{origin} is a Git LFS pointer, not a model. Run `git lfs pull`.")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(
            f"{origin} is not a valid ONNX model ({error}). It may be cut short or corrupt."
        ) from error
    if not model.HasField("graph"):
        raise ModelError(f"{origin} is not a valid ONNX model: it has no graph.")
    return unpacked(model)


def _locate(location: str, model: Path | None) -> Path:
    beside_link = Path(os.path.realpath((model.parent if model else Path()) / location))
    if model is None or beside_link.exists():
        return beside_link
    return Path(os.path.realpath(Path(os.path.realpath(model)).parent / location))


def _is_beside(file: Path, model: Path) -> bool:
    """Hugging Face's cache links a model and its data into one other folder."""
    folders = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent
    return any(map(file.is_relative_to, folders))


def _read_external(
    tensor: onnx.TensorProto, entries: dict[str, str], model: Path | None, trusted: Container[Path]
) -> Place:
    """An error gives only its reason, which other tensors may share."""
    try:
        file = _locate(entries.get("location", ""), model)
        if file not in trusted and model is None:
            raise ExternalDataError(
                "cannot be found from a model that is given as bytes. Load the model by its path."
            )
        if file not in trusted and model and not _is_beside(file, model):
            raise ExternalDataError(
                "is outside the model's folder. Copy the data into that folder; "
                "a link to another folder is refused too."
            )
        if not file.is_file():
            raise ExternalDataError("is missing or is not a regular file. Put it beside the model.")
        size = file.stat().st_size
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ExternalDataError(
                f"has {size} bytes, which do not hold the tensor. It may be cut short."
            )
        with file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
    except (OSError, ValueError, TypeError) as error:
        raise ExternalDataError(f"cannot be read: {error}") from error
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return Place(file, offset, length)
