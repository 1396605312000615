"""What a line of Python may read, from its bytecode."""

import dis
import functools
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType

_FOREIGN = {
    *sys.stdlib_module_names,
    *("tremula", "poptorch", "popart", "popdist", "torch", "torchgen", "numpy", "sympy", "mpmath"),
    *("typing_extensions", "_frozen_importlib", "_frozen_importlib_external"),
}
_WATCHED = ("torch.nn.", "torch.distributions.", "torch.ao.", "torch.optim.", "tremula.frameworks")
_LOOKUPS = {"getattr", "hasattr", "attrgetter", "vars", "__dict__", "__getattribute__", "globals"}
_TEXT = {"BUILD_STRING", "BINARY_OP"}


@functools.cache
def is_foreign(module: str | None) -> bool:
    """Whether a module is machinery, whose own variables say nothing about a model."""
    name = module or ""
    return name.partition(".")[0] in _FOREIGN and not name.startswith(_WATCHED)


@dataclass
class Line:
    globals: list[str] = field(default_factory=list)
    cells: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    """With the strings in it, any of which may name one."""
    stores: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    paths: list[list[str]] = field(default_factory=list)
    """Each variable, with the attributes that follow it, as in ``np.random.rand``."""
    looks_up: bool = False
    """It may read an attribute whose name it computes."""
    builds_text: bool = False


@functools.lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines: dict[int | None, Line] = defaultdict(Line)
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        line = lines[instruction.positions and instruction.positions.lineno]
        op, name = instruction.opname, instruction.argval
        if op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            line.attributes.append(name)
            path.append(name)
        elif op != "EXTENDED_ARG":
            path = []
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in op:
            path = [name[-1] if isinstance(name, tuple) else name]  # Some load two variables.
            line.paths.append(path)
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"):
            line.globals.append(name)
        elif op in ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF"):
            line.cells.append(name)
        elif op in ("STORE_ATTR", "DELETE_ATTR"):
            line.stores.append(name)
        elif op == "IMPORT_NAME":
            line.imports.append(name)
        elif op == "LOAD_CONST":
            constants = name if isinstance(name, tuple) else (name,)
            line.attributes += [text for text in constants if isinstance(text, str)]
        line.looks_up |= isinstance(name, str) and name in _LOOKUPS
        line.builds_text |= op in _TEXT or name == "format"
    return lines
