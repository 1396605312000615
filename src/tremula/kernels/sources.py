"""The kernels' C++, and how it is compiled. ``setup.py`` reads this too, without PyTorch."""

import hashlib
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tremula.errors import TremulaError
from tremula.toolchain import MISSING, compiler

SOURCES = Path(__file__).with_name("native")
BUILT = Path(__file__).with_name("built")
"""The libraries that were built when Tremula was installed."""
_FLAGS = (
    *("-O2", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-Wno-psabi"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-exceptions"),
)
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")
INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX512, "-mprefer-vector-width=512"), "NEON": ()}


class BuildError(TremulaError):
    """The kernels cannot be built here."""


@dataclass(frozen=True)
class Build:
    source: str
    instructions: str
    flags: Sequence[str] = ()

    def file_name(self) -> str:
        """It changes with the code, the flags and ``CXX``."""
        code = with_headers(SOURCES / self.source)
        settings = (os.environ.get("CXX") or None, self._flags(), code)
        key = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
        return f"{Path(self.source).stem}-{self.instructions}-{key}.so"

    def run(self, target: Path) -> None:
        if (program := compiler()) is None:
            raise BuildError(MISSING)
        command = [*program, str(SOURCES / self.source), *self._flags(), "-o", str(target)]
        done = subprocess.run(command, capture_output=True)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines() or [""]
            reason = next((line for line in lines if "error" in line), lines[0])
            raise BuildError(f"{program[0]} cannot build the kernels ({reason[:300]}).")

    def _flags(self) -> list[str]:
        return [*_FLAGS, *INSTRUCTIONS[self.instructions], *self.flags]


def with_headers(path: Path, found: dict[str, str] | None = None) -> dict[str, str]:
    """By name, the text of a file and of all that it includes from its own folder."""
    found = {} if found is None else found
    if path.name not in found:
        found[path.name] = path.read_text()
        for header in re.findall(r'#include "(.+)"', found[path.name]):
            with_headers(path.with_name(header), found)
    return found
