"""CIFAR-10's official archives, in the Python or the binary format, packed or not."""

import functools
import io
import pickle
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from classifier.errors import UsageError

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
NAMES = (
    "cifar-10-batches-bin",
    "cifar-10-batches-py",
    "cifar-10-binary.tar.gz",
    "cifar-10-python.tar.gz",
)


class _ArraysOnly(pickle.Unpickler):
    """The Python format is a pickle. This builds its arrays, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_reconstruct" and module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            return np.empty(0).__reduce__()[0]
        if (module, name) in (("numpy", "ndarray"), ("numpy", "dtype")):
            return getattr(np, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


class ArchiveImages:
    classes = CLASSES

    def __init__(self, path: Path, train: bool) -> None:
        self._path = path
        self._parts = [f"data_batch_{n}" for n in range(1, 6)] if train else ["test_batch"]
        self.files = [str(file) for file in (sorted(path.iterdir()) if path.is_dir() else [path])]

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = self._rows[indices]
        return rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, 0]

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """As in the binary format: a label, then the red, green and blue planes."""
        try:
            found = {Path(name).stem: _parse(name, content) for name, content in self._contents()}
            return np.concatenate([found[part] for part in self._parts])
        except KeyError as error:
            problem = f"it lacks {error}"
        except (
            OSError,
            EOFError,
            ValueError,
            pickle.UnpicklingError,
            tarfile.TarError,
            zlib.error,
        ) as error:
            problem = str(error)
        raise UsageError(
            f"{self._path} is not a whole CIFAR-10 archive: {problem}. Download it again."
        )

    def _contents(self) -> Iterator[tuple[str, bytes]]:
        if self._path.is_dir():
            for file in map(Path, self.files):
                if file.stem in self._parts:
                    yield file.name, file.read_bytes()
            return
        with tarfile.open(self._path) as archive:
            for member in archive:
                if Path(member.name).stem in self._parts and (file := archive.extractfile(member)):
                    yield member.name, file.read()


def _parse(name: str, content: bytes) -> np.ndarray:
    if name.endswith(".bin"):
        return np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
    batch = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
    return np.column_stack([np.array(batch["labels"], np.uint8), batch["data"]])
