"""Builds the kernels while Tremula is installed, so that no model waits for them.

One that fails here is tried again on first use, which can tell the user why.
"""

import os
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent / "src"))
from tremula.kernels.sources import BUILT, SOURCES, Build, BuildError

INSTRUCTIONS = {"x86_64": ("AVX2", "AVX512"), "aarch64": ("NEON",), "arm64": ("NEON",)}
PACKAGE = "tremula.kernels.built"
BUILDS = {
    f"{path.stem}_{instructions}": Build(path.name, instructions)
    for path in sorted(SOURCES.glob("*.cpp"))
    if "#include <c10/" not in path.read_text()  # PyTorch is not installed yet.
    for instructions in INSTRUCTIONS.get(platform.machine(), ())
}


class BuildKernels(build_ext):
    def initialize_options(self) -> None:
        super().initialize_options()
        self.parallel = os.cpu_count()

    def get_ext_filename(self, fullname: str) -> str:
        *package, name = fullname.split(".")
        return os.path.join(*package, BUILDS[name].file_name())

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            BUILDS[extension.name.rpartition(".")[2]].run(target)
        except BuildError as error:
            raise CompileError(str(error)) from error

    def copy_extensions_to_source(self) -> None:
        BUILT.mkdir(exist_ok=True)
        for stale in BUILT.glob("*.so"):
            stale.unlink()
        super().copy_extensions_to_source()


class ForAnyPython(bdist_wheel):
    """The kernels use nothing of Python's."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(f"{PACKAGE}.{name}", [], optional=True) for name in BUILDS],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": ForAnyPython},
)
