"""What a program wants of its other libraries that the installed ones do not have."""

import functools
import importlib
import importlib.util
import inspect
import sys
import warnings

from tremula.cli.check.names import Kind, Verdict

_CHANGED = frozenset(
    {"numpy", "scipy", "PIL", "torch", "torchvision", "torchaudio", "torch_geometric"}
    | {"transformers", "timm", "collections", "fractions", "inspect", "time"}
)
"""Those that have lost names since the SDK's time. No other is imported to look inside it."""
_ADVICE = {
    "cppimport": "`tremula run` supplies it to programs that build Poplar's operators.",
    "distutils": "pip install setuptools==69.5.1",
    "examples_utils": "Install github.com/graphcore/examples-utils at v3.4.",
    "mpi4py": "poprun does not use MPI: call popdist.horovod. `tremula run` gives PopXL a barrier.",
    "pkg_resources": "pip install setuptools==69.5.1",
    "torch_scatter": "pip install --no-build-isolation torch-scatter",
}


@functools.cache
def judge(name: str) -> tuple[str, Verdict] | None:
    """The first part of a dotted name that is missing, and what to do."""
    package, *parts = name.split(".")
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        advice = _ADVICE.get(package, "")
        return package, Verdict(Kind.MISSING, f"It is not installed. {advice}".strip())
    if package not in _CHANGED or not parts:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            missing = _first_missing(package, parts)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return name, Verdict(Kind.MISSING, f"Importing it raises {type(error).__name__}: {cause}")
    if missing is None:
        return None
    version = getattr(sys.modules[package], "__version__", f"of Python {sys.version.split()[0]}")
    advice = "Use today's name, or a release of the program's time."
    return missing, Verdict(Kind.MISSING, f"{package} {version} lacks it. {advice}")


def _first_missing(package: str, parts: list[str]) -> str | None:
    """The last part is only looked for, because loading it can take seconds."""
    owner = importlib.import_module(package)
    for count, part in enumerate(parts, 1):
        if not inspect.ismodule(owner) or part == "__main__":
            break
        child = f"{owner.__name__}.{part}"
        if part in dir(owner) or hasattr(owner, part):
            owner = getattr(owner, part) if count < len(parts) else owner
        elif child in sys.modules or (
            hasattr(owner, "__path__") and importlib.util.find_spec(child)
        ):
            owner = importlib.import_module(child) if count < len(parts) else owner
        else:
            return ".".join((package, *parts[:count]))
    return None
