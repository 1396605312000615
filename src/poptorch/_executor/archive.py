"""The file that ``save`` writes: what it takes to compile a model again.

It is a zip archive that holds nothing of the engine's, so later releases can open it.

    manifest.json   the format's version, the options, weight groupings and random state
    inputs.pt       the arguments, with tensors that have shapes and types but no data
    model.pt        the model and its optimiser, unless they were left out

The last two are written by ``torch.save``, because they hold the user's own classes.
"""

import contextlib
import errno
import json
import lzma
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import tremula
from poptorch._errors import Error, create_error, require
from poptorch._executor.arguments import Args
from poptorch._logging import logger
from poptorch._options import serialization
from poptorch.enums import ConnectionType
from poptorch.options import Options
from tremula.files import replacing

_FORMAT, _VERSION = "tremula-poptorch-executable", 1
_MEMBERS = ({"manifest.json", "inputs.pt"}, {"manifest.json", "inputs.pt", "model.pt"})
# A flipped bit can also make a member look encrypted, or compressed.
_DAMAGE = (
    *(zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError),
    *(RuntimeError, zlib.error, lzma.LZMAError),
)
FileName = str | os.PathLike[str]


@dataclass(frozen=True)
class Archive:
    training: bool
    options: Options
    inputs: Args
    groups: dict[str, Any]
    rng_state: list[int] | None
    model: Any = None
    optimizer: Any = None


def _file(filename: FileName) -> Path:
    path = Path(filename)
    return path / "model.poptorch" if path.is_dir() else path


def write(filename: FileName, archive: Archive) -> None:
    """A failure leaves an earlier file of that name as it was."""
    path = _file(filename)
    if path != Path(filename):
        logger.warning("save(): %s is a directory, saving model to %s", filename, path)
    require(not path.parent.is_file(), f"Destination folder {path.parent} is not a directory")
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "written_by": f"tremula {tremula.__version__}",
        "training": archive.training,
        "options": serialization.to_json(archive.options),
        "replica_groupings": serialization.encode(archive.groups),
        "rng_state": archive.rng_state,
    }
    blanks = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in archive.inputs.tensors()]
    inputs = archive.inputs.with_tensors(blanks)
    members = {
        "inputs.pt": {"args": inputs.args, "names": inputs.arg_names, "kwargs": inputs.kwargs}
    }
    if archive.model is not None:
        members["model.pt"] = {"model": archive.model, "optimizer": archive.optimizer}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file, zipfile.ZipFile(file, "w") as folder:
            folder.writestr("manifest.json", json.dumps(manifest, indent=1))
            for name, contents in members.items():
                _add(folder, name, contents)
    except (OSError, RuntimeError) as error:
        # When a write fails, torch.save raises an error of its own as it closes.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise create_error(
            f"Cannot write {path}: {cause.strerror or cause}. Any earlier file of that name is "
            "unharmed. Make room, or choose another folder."
        ) from error


def _add(folder: zipfile.ZipFile, name: str, contents: Any) -> None:
    try:
        with folder.open(name, "w", force_zip64=True) as member:
            torch.save(contents, member)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        fix = ", or pass export_model=False" if name == "model.pt" else ""
        raise create_error(
            f"The {name.removesuffix('.pt')} cannot be pickled ({error}). Define its classes and "
            f"functions at the top level of a module{fix}."
        ) from error


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # Not a bad offset or stream, but a file that cannot be opened.
        raise create_error(
            f"Invalid file {path}: it is damaged, or Tremula did not save it ({error}). The "
            "Poplar SDK's executables hold IPU code: export the model again with Tremula."
        ) from error
    except (ImportError, AttributeError) as error:
        raise create_error(
            f"{path} refers to code that cannot be found ({error}). Define or import the model's "
            "classes first, or wrap the model yourself and call its loadExecutable()."
        ) from error


def _member(folder: zipfile.ZipFile, name: str) -> dict[str, Any]:
    with folder.open(name) as member:
        while member.read(2**24):  # Only reading it all, in order, tests the checksum.
            pass
        member.seek(0)
        return torch.load(member, weights_only=False)


def read(filename: FileName, with_model: bool) -> Archive:
    """This unpickles, and so runs whatever code the file names."""
    path = _file(filename)
    with _readable(path), zipfile.ZipFile(path) as folder:
        manifest = json.loads(folder.read("manifest.json"))
        if manifest["format"] != _FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        if manifest["version"] > _VERSION:
            raise create_error(
                f"Invalid file {path}: it has format version {manifest['version']}, and this "
                f"release reads up to {_VERSION}. Upgrade Tremula."
            )
        if set(folder.namelist()) not in _MEMBERS or any(x.comment for x in folder.infolist()):
            raise ValueError(f"it holds {folder.namelist()}")
        options = serialization.from_json(manifest["options"])
        options.deleteIfExists("ipu_version")
        if options.connection_type == ConnectionType.Never:  # It was compiled offline.
            options.connectionType(ConnectionType.Always)
        saved = _member(folder, "inputs.pt")
        inputs = Args(saved["args"], saved["names"], saved["kwargs"])
        zeros = [torch.zeros(x.shape, dtype=x.dtype) for x in inputs.tensors()]
        has_model = with_model and "model.pt" in folder.namelist()
        return Archive(
            manifest["training"],
            options,
            inputs.with_tensors(zeros),
            serialization.decode(manifest["replica_groupings"]),
            manifest["rng_state"],
            **(_member(folder, "model.pt") if has_model else {}),
        )


def check_suits(filename: FileName, archive: Archive, training: bool, options: Options) -> None:
    """The saved inputs mean what they did only if they are divided in the same way."""

    def batching(training: bool, options: Options) -> dict[str, Any]:
        return {
            "training": training,
            "deviceIterations": options.device_iterations,
            "gradientAccumulation": options.Training.gradient_accumulation,
            "replicationFactor": options.replication_factor,
            "inputReplicaGrouping": options.input_group_size,
        }

    own = batching(training, options)
    for name, saved in batching(archive.training, archive.options).items():
        if saved != own[name]:
            raise create_error(
                f"{filename} was saved with {name}={saved}, but this model has {own[name]}. "
                "Wrap the model as it was then, or call compile() instead."
            )
