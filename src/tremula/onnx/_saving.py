"""Write a model and its external data, so that a failure leaves a whole model, old or new."""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import numpy_helper

from tremula import files
from tremula.onnx._loading import Place, without_data

Groups = Mapping[Path, Sequence[onnx.TensorProto]]
Replacing = Callable[[Path], AbstractContextManager[BinaryIO]]


def write_tensors(
    stream: BinaryIO, file: Path, tensors: Iterable[onnx.TensorProto]
) -> dict[str, Place]:
    places = {}
    for tensor in tensors:
        data = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        places[tensor.name] = Place(file, stream.tell(), len(data))
        stream.write(data)
    return places


def serialize(model: onnx.ModelProto, places: Mapping[str, Place], folder: Path | None) -> bytes:
    """The initializers in ``places`` become references, relative to ``folder`` if there is one."""
    if places:
        model = without_data(model, places)
    for tensor in model.graph.initializer:
        if place := places.get(tensor.name):
            tensor.data_location = onnx.TensorProto.EXTERNAL
            location = place.file.relative_to(folder) if folder else place.file
            entries = {"location": location, "offset": place.offset, "length": place.length}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


def save_model(
    model: onnx.ModelProto, path: Path, groups: Groups, replacing: Replacing = files.replacing
) -> dict[str, Place]:
    """``groups`` has the initializers that go in other files, in the folder of ``path``."""

    def write(groups: Groups) -> dict[str, Place]:
        places: dict[str, Place] = {}
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(replacing(path))
            for file, group in groups.items():
                places |= write_tensors(stack.enter_context(replacing(file)), file, group)
            stream.write(serialize(model, places, path.parent))
            stream.flush()  # A full disk must show before any file is replaced.
        return places

    # Two files cannot be replaced in one step. So while its data files change, a model that
    # exists already refers to a spare copy of the new data.
    prefix = f".{zlib.crc32(os.fsencode(path.name)):08x}"
    spares = [path.with_name(f"{prefix}-{number}.spare") for number in (0, 1)]
    if path.exists() and any(file.exists() for file in groups):
        # A writer that was killed may have left the model with the first spare.
        spare = spares[spares[0].exists() and spares[0].name.encode() in path.read_bytes()]
        write({spare: [tensor for group in groups.values() for tensor in group]})
    places = write(groups)
    for spare in set(spares) - set(groups):
        spare.unlink(missing_ok=True)
    return places
