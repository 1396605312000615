"""``tremula doctor``: tries what a run needs, and says how to mend what fails."""

import argparse
import importlib.util
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import tremula
from tremula.cache import Cache, size_limit
from tremula.cli._table import columns
from tremula.cli.cache import chosen_folder
from tremula.errors import TremulaError
from tremula.runtime import cores, pool
from tremula.toolchain import compiler

_LOW_DISK_BYTES = 2**30
_COMPILE_SECONDS = 120
_PROBE = """#include <omp.h>
#include <optional>
extern "C" int threads() { return std::optional<int>(omp_get_max_threads()).value(); }
"""


class _Warning(Exception):
    """Programs run, but more slowly or less surely than they could."""


def main(parser: argparse.ArgumentParser, words: Sequence[str]) -> int:
    parser.parse_args(words)
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "packages": _packages,
        "settings": _settings,
        "compiler": _compiler,
        "kernels": _kernels,
        "threads": _threads,
        "devices": _devices,
        "pool": _pool,
        "cache": _cache,
    }
    rows = []
    for name, check in checks.items():
        try:
            rows.append(("ok", name, check()))
        except _Warning as warning:
            rows.append(("warning", name, str(warning)))
        except Exception as error:  # One broken part must not hide the state of the others.
            rows.append(("error", name, " ".join(str(error).split())))
    print(columns(rows))
    return int(any(status == "error" for status, _, _ in rows))


def _versions() -> str:
    import torch

    found = f"Tremula {tremula.__version__}, Python {platform.python_version()}"
    found += f", PyTorch {torch.__version__}"
    try:
        importlib.import_module("tremula.runtime.executable")
    except (ImportError, AttributeError) as error:
        raise TremulaError(
            f"{found}. The engine cannot be imported ({error}). `pip check` names the packages "
            "whose versions do not fit."
        ) from error
    return found


def _packages() -> str:
    """A Poplar SDK's ``enable`` script puts its own packages ahead of ours."""
    home = Path(tremula.__file__).resolve().parents[1]
    for name in ("poptorch", "popart", "popdist"):
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise TremulaError(f"{name} cannot be imported. Install Tremula again.")
        if Path(spec.origin).resolve().parents[1] != home:
            raise TremulaError(
                f"{name} comes from {spec.origin}, not from Tremula. Take that folder off "
                "PYTHONPATH, or use an environment without the Poplar SDK."
            )
    return f"poptorch, popart and popdist come from {home}"


def _settings() -> str:
    from tremula.plan import Tuning

    chosen = sorted(name for name in os.environ if name.startswith(("TREMULA_", "POPTORCH_")))
    return ", ".join([f"back end {Tuning().backend}", *(f"{n}={os.environ[n]}" for n in chosen)])


def _compiler() -> str:
    effect = "so models run on the slower direct back end"
    command = compiler()
    if command is None:
        raise _Warning(f"No C++ compiler is installed, {effect}. Install g++, or set CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise _Warning(f"Python.h is missing, {effect}. Install Python's headers (python3-dev).")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cpp").write_text(_PROBE)
        flags = ["-std=c++17", "-fopenmp", "-shared", "-fPIC", "probe.cpp", "-o", "probe.so"]
        built = _run([*command, *flags], folder)
        if built.returncode:
            reason = next(iter(built.stderr.splitlines()), f"exit status {built.returncode}")
            raise _Warning(
                f"{command[0]} cannot build C++17 with OpenMP ({reason}), {effect}. "
                "Install g++, or set CXX."
            )
        version = _run([*command, "--version"], folder).stdout.partition("\n")[0]
    return f"{version} builds C++17 with OpenMP"


def _kernels() -> str:
    from tremula.kernels.library import instructions, load_all
    from tremula.kernels.registry import ROWS
    from tremula.plan import Tuning

    if not Tuning().kernels:
        return "off, as TREMULA_KERNELS asks"
    failures = load_all((each for row in ROWS for each in row.libraries), Cache(chosen_folder()))
    broken = [row.name for row in ROWS if any(each in failures for each in row.libraries)]
    if failures:
        reason = next(iter(failures.values()))
        raise _Warning(f"{reason} PyTorch's slower operators run in place of: {', '.join(broken)}")
    return f"built for {instructions()}: {', '.join(dict.fromkeys(row.name for row in ROWS))}"


def _run(command: list[str], folder: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, capture_output=True, errors="replace", timeout=_COMPILE_SECONDS
    )


def _threads() -> str:
    import torch

    threads, usable = torch.get_num_threads(), cores.usable_cores()
    hardware = sum(map(len, usable))
    limit = max(1, int(min(hardware, cores.container_quota() or hardware)))
    best = min(len(usable), limit)
    found = f"{threads} for {best} usable cores, with {torch.backends.cpu.get_cpu_capability()}"
    if not best <= threads <= limit:
        effect = "They wait for each other" if threads > limit else "Some cores stay idle"
        raise _Warning(f"{found}. {effect}: set OMP_NUM_THREADS={best}.")
    return found


def _devices() -> str:
    import torch

    found = []
    for device in pool.real_devices():
        if device.type == "cuda":
            torch.ones(2, 2, device=device).matrix_power(2).cpu()  # Fails without kernels for it.
            free, total = torch.cuda.mem_get_info(device)
            name = torch.cuda.get_device_name(device)
            found.append(f"{device} ({name}, {free / 2**30:.0f} of {total / 2**30:.0f} GB free)")
    if found and importlib.util.find_spec("triton") is None:
        raise _Warning(f"{', '.join(found)}. Nothing compiles for it: pip install triton")
    if found or torch.cuda.is_available():
        return ", ".join(found) or "cpu, as TREMULA_DEVICE asks"
    if os.path.exists("/dev/nvidiactl") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        cause = "Update the driver" if torch.version.cuda else "Install a CUDA build of PyTorch"
        raise _Warning(f"cpu. There is an NVIDIA driver, but PyTorch sees no GPU. {cause}.")
    return "cpu (PyTorch sees no CUDA GPU)"


def _pool() -> str:
    free = pool.size() - len(pool.holders())
    if not free:
        raise _Warning("Every virtual IPU is held. `tremula devices` shows by whom.")
    return f"{free} of {pool.size()} virtual IPUs are free"


def _cache() -> str:
    folder = chosen_folder()
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    owner = "POPTORCH" if os.environ.get("POPTORCH_CACHE_DIR") else "TREMULA"
    advice = f"Set {owner}_CACHE_DIR to another folder."
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise TremulaError(f"{folder} cannot be written to. {advice}")
    free = shutil.disk_usage(nearest).free
    found = f"{folder}, limited to {size_limit() // 2**20} MB, with {free / 2**30:.1f} GB free"
    if free < _LOW_DISK_BYTES:
        raise _Warning(f"{found}, where off-chip tensors go too. {advice}")
    return found
