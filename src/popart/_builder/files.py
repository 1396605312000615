"""Read and write a model together with the files that hold its external tensors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import EncodeError

from popart._errors import popart_exception
from tremula import files
from tremula.onnx import ModelError
from tremula.onnx.internal import (
    ExternalDataError,
    Place,
    load_with_places,
    save_model,
    serialize,
    write_tensors,
)

PathLike = str | os.PathLike[str]

# A model that is passed on as bytes has no folder, so it may refer only to these files.
_known: set[Path] = set()
# The files that the program itself named for writing. No other model's data is overwritten.
_chosen: set[Path] = set()


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents take the file's place, unless the block raises."""
    if not path.parent.is_dir():
        raise popart_exception(f"Saving to file {path}, but its parent directory does not exist")
    try:
        with files.replacing(path) as stream:
            yield stream
    except OSError as error:
        raise popart_exception(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _within_the_size_limit() -> Iterator[None]:
    try:
        yield
    except (EncodeError, ValueError) as error:
        raise popart_exception(
            "The model is larger than the 2 GB that ONNX allows. Move its weights out with "
            "saveInitializersExternally."
        ) from error


@dataclass
class StoredModel:
    model: onnx.ModelProto
    """With all its data in memory."""
    external: dict[str, Place] = field(default_factory=dict)
    """The initializers that are stored apart, in the order of their files."""
    origin: Path | None = None

    @classmethod
    def read(cls, source: bytes | PathLike) -> StoredModel:
        """From a serialised model or a path."""
        if not isinstance(source, bytes | str | os.PathLike):
            raise TypeError(
                f"Expected a serialised ONNX model or a path, not {type(source).__name__}. "
                "Call SerializeToString() on a ModelProto."
            )
        try:
            model, places = load_with_places(source, _known)
        except ExternalDataError as error:
            raise popart_exception(str(error)) from error
        except ModelError as error:
            shown = "<bytes>" if isinstance(source, bytes) else os.fspath(source)
            raise popart_exception(
                f"Failed to load a ModelProto from the string '{shown}'.\n{error}\nCheck that it "
                "is either a valid path to an existing onnx model file, or is a valid onnx "
                "ModelProto string."
            ) from error
        _known.update(place.file for place in places.values())
        names = {tensor.name for tensor in model.graph.initializer}
        in_order = sorted(places.items(), key=lambda item: item[1])
        external = {name: place for name, place in in_order if name in names}
        return cls(model, external, None if isinstance(source, bytes) else _real(source))

    def serialize(self) -> bytes:
        """External tensors are references by absolute path, for use within this process."""
        with _within_the_size_limit():
            return serialize(self.model, self.external, None)

    def _initializers(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for tensor in self.model.graph.initializer}

    def externalize(self, names: Iterable[str], filename: PathLike) -> None:
        """Writes initializers to a file of their own, which the model then refers to."""
        tensors, file, names = self._initializers(), _real(filename), list(dict.fromkeys(names))
        for name in names:
            if name not in tensors:
                raise popart_exception(f"Tensor '{name}' is not an initializer")
            if name in self.external and self.external[name].file in _chosen:
                raise popart_exception(f"Tensor '{name}' already has an external data_location")
        self._store([*(name for name in self._stored_in(file) if name not in names), *names], file)

    def relocate(self, old: PathLike, new: PathLike) -> None:
        """Writes the tensors of one external file to another, which the model then refers to."""
        if not _real(old).exists():
            raise popart_exception(
                f"Updating externally saved tensor location from file '{old}' to '{new}', but "
                f"file '{old}' does not exist"
            )
        names = self._stored_in(_real(old))
        if not names:
            raise popart_exception(
                f"No ONNX model initializers have external location set to '{old}'"
            )
        self._store(list(dict.fromkeys(self._stored_in(_real(new)) + names)), _real(new))

    def store_beside(self, name: str, neighbour: str) -> None:
        """From the next ``save``, a new initializer shares the file of another, if it has one."""
        if neighbour in self.external:
            self.external.setdefault(name, Place(self.external[neighbour].file, 0, 0))

    def _stored_in(self, file: Path) -> list[str]:
        return [name for name, place in self.external.items() if place.file == file]

    def _store(self, names: list[str], file: Path) -> None:
        tensors = self._initializers()
        with replacing(file) as stream:
            places = write_tensors(stream, file, (tensors[name] for name in names))
        self.external = {n: p for n, p in self.external.items() if n not in places} | places
        _known.add(file)
        _chosen.add(file)

    def save(self, filename: PathLike) -> None:
        """Writes the model and its external tensors. A failure leaves a whole model, old or new.

        The tensors go to their own file if the program chose it and it is in the model's
        folder, or if the model is saved over itself. Otherwise they go to ``filename.data``.
        """
        path, tensors = _real(filename), self._initializers()
        groups: dict[Path, list[onnx.TensorProto]] = {}
        for name, (file, _, _) in self.external.items():
            if file == path:
                raise popart_exception(f"{filename} holds the model's external tensors.")
            if not file.is_relative_to(path.parent) or not (file in _chosen or path == self.origin):
                file = path.with_name(path.name + ".data")
            groups.setdefault(file, []).append(tensors[name])
        with _within_the_size_limit():
            places = save_model(self.model, path, groups, replacing)
        self.external |= {n: p for n, p in places.items() if p.file == self.external[n].file}
