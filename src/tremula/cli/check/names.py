"""What a dotted name of the SDK means here, from the tables in ``tremula.sdk``."""

import collections
import difflib
import enum
import importlib
import inspect
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tremula.sdk import other_packages, popart_names, popdist_names, poptorch_names, popxl_names
from tremula.sdk.entry import Effect, Entry
from tremula.sdk.session_options import SESSION_OPTIONS

OPTIONS = "poptorch.Options"
SESSION = "popart.SessionOptions"


class Kind(enum.Enum):
    IMPOSSIBLE = "impossible"
    UNKNOWN = "unknown"
    INVALID = "invalid"
    DYNAMIC = "cannot be captured"
    OPERATOR = "needs a function"
    MISSING = "missing"
    RUN = "needs tremula run"
    HINT = "hint"
    DIFFERS = "note"


FAILING = (Kind.IMPOSSIBLE, Kind.UNKNOWN, Kind.INVALID)


class Verdict(NamedTuple):
    kind: Kind
    note: str


_OURS = ("poptorch", "popart", "popdist", "popxl")
_SUPPLIED_BY_RUN = {
    "horovod.torch": "Or use poprun --compat, or import popdist.horovod instead.",
    "popxl_addons": "Install Graphcore's own package. Tremula supplies its C++ operators.",
}
_ENTRIES: dict[str, Entry] = {
    **{f"{SESSION}.{name}": entry for name, entry in SESSION_OPTIONS.items()},
    **{
        entry.name: entry
        for table in (poptorch_names, popart_names, popdist_names, popxl_names, other_packages)
        for entry in table.ENTRIES
    },
}
_ALIASES = (
    (r"^poptorch\.(enums|ops|options)\.(?!_)", "poptorch."),
    (r"^poptorch\.Options\._Popart\b", f"{OPTIONS}.Popart"),
    (r"^horovod\.torch\.", "popdist.horovod."),
    (r"^popart_core\b", "popart"),
)
_EXECUTOR = "poptorch.PoplarExecutor"
_WRAPPERS = ("poptorch.trainingModel", "poptorch.inferenceModel", "poptorch.load")
_CHAINING = re.compile(r"poptorch\.(Options|TensorLocationSettings)\.(\w+\.)?(?!toDict)\w+")


def is_sdk(module: str) -> bool:
    package = canonical(module).partition(".")[0]
    return package in (*_OURS, "horovod", "popxl_addons") or package in _ENTRIES


def canonical(name: str) -> str:
    for pattern, replacement in _ALIASES:
        name = re.sub(pattern, replacement, name)
    return name


def members(owner: str) -> list[str]:
    inside = (name[len(owner) + 1 :] for name in _ENTRIES if name.startswith(f"{owner}."))
    return sorted({name.partition(".")[0] for name in inside})


def result_of(function: str) -> str | None:
    """What a call returns, where that is known. An instance goes by the name of its class."""
    owner, _, last = function.rpartition(".")
    if function in _WRAPPERS:
        return _EXECUTOR
    if function == "popdist.poptorch.Options":
        return OPTIONS
    if last[:1].isupper():
        return function if function != _EXECUTOR and members(function) else None
    return owner if _CHAINING.fullmatch(function) else None


def _distinctive() -> dict[str, str]:
    """Members that are unlikely to be anybody else's, and mean the same wherever they are."""
    owners = collections.defaultdict(list)
    for name in _ENTRIES:
        if name.count(".") > 1 and re.fullmatch(r"[a-z]+[A-Z]\w*", last := name.split(".")[-1]):
            owners[last, name.startswith(SESSION)].append(name)
    return {
        last + ("=" if is_field else "()"): names[0]
        for (last, is_field), names in owners.items()
        if len({_ENTRIES[name].effect for name in names}) == 1
    }


DISTINCTIVE = _distinctive()
"""Full names, by ``method()`` or ``field=``."""


def judge(name: str, called: bool = False) -> Verdict | None:
    """None for a name that works as in the SDK."""
    if note := _SUPPLIED_BY_RUN.get(name):
        return Verdict(Kind.RUN, note)
    if entry := _ENTRIES.get(name):
        return _verdict(entry)
    if not name.startswith(tuple(f"{package}." for package in _OURS)) or members(name):
        return None
    if _may_exist(name, called):
        return None
    owner, _, last = name.rpartition(".")
    return _unknown(last, members(owner))


def judge_key(key: str) -> Verdict | None:
    """A key of ``Options.Popart.set``. A few that PopART acts on are hints in PopTorch."""
    entry = SESSION_OPTIONS.get(key)
    return _verdict(entry) if entry else _unknown(key, SESSION_OPTIONS)


def judge_operator(name: str, domain: str) -> Verdict | None:
    """A ``custom_op``. It is no failure, since a package may register the function."""
    from poptorch._ops.shipped import SHIPPED

    if (domain, name) in SHIPPED:
        return None
    way_round = f"Write it in PyTorch, under @poptorch.registerCustomOp({name!r}, {domain!r})."
    return Verdict(Kind.OPERATOR, way_round)


def judge_json(text: str) -> Verdict | None:
    """The argument of ``Options.from_json``."""
    import poptorch
    from poptorch._options import config

    try:
        poptorch.Options().from_json(text)
    except config.FAULTS as error:
        return Verdict(Kind.INVALID, config.explain(error))
    return None


def _verdict(entry: Entry) -> Verdict | None:
    if entry.effect is Effect.SEMANTIC:
        return Verdict(Kind.DIFFERS, entry.note) if entry.note else None
    if entry.effect is Effect.HINT:
        return Verdict(Kind.HINT, entry.note or "It tunes IPU hardware, and has no effect.")
    return Verdict(Kind.IMPOSSIBLE, entry.note)


def _unknown(word: str, known: Iterable[str]) -> Verdict:
    similar = difflib.get_close_matches(word, known, 1, 0.8)
    advice = f"Is it {similar[0]}?" if similar else "Tremula follows Poplar SDK 3.4."
    return Verdict(Kind.UNKNOWN, f"There is no such name here. {advice}")


def _may_exist(name: str, called: bool) -> bool:
    """The tables leave out private names, enumerations' values and plain attributes."""
    package, *parts = name.split(".")
    owner: Any = importlib.import_module(package)
    path = package
    for part in parts:
        if path in (OPTIONS, SESSION):
            owner = owner()
        elif isinstance(owner, property):
            return True
        path += f".{part}"
        if part in dir(owner):
            owner = getattr(owner, part)
        elif inspect.ismodule(owner):
            try:
                owner = importlib.import_module(f"{owner.__name__}.{part}")
            except ImportError:
                return hasattr(owner, part)
        elif hasattr(owner, "__members__") or path.startswith(SESSION):
            return hasattr(owner, part)
        else:  # Instances have attributes that their class lacks, and executors have the model's.
            return not called or path != name or path.startswith(_EXECUTOR) or _offers(owner, part)
    return True


def _offers(owner: Any, method: str) -> bool:
    """What is annotated with a class may be of any class derived from it."""
    derived: list[type] = owner.__subclasses__() if isinstance(owner, type) else []
    return hasattr(owner, method) or any(_offers(kind, method) for kind in derived)
