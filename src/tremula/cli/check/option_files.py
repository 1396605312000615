"""Tries files of options with PopTorch's own parser."""

import ast
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from tremula.cli.check import names
from tremula.cli.check.scan import Finding, scan

SUFFIXES = (".conf", ".config", ".cfg", ".txt")
_CALL = re.compile(rf"options\.({'|'.join(names.members(names.OPTIONS))}|_[Pp]opart)[.(]")
_LARGEST = 1 << 16
"""In bytes. Anything longer is data."""


def is_one(file: Path) -> bool:
    """Whether most of a file's lines start as a call on ``poptorch.Options`` does."""
    from poptorch._options import config

    try:
        lines = config.read_calls(file) if file.stat().st_size <= _LARGEST else []
    except OSError:
        return False
    return 2 * sum(bool(_CALL.match(call)) for _, call in lines) > len(lines)


def named_in(tree: ast.Module, file: Path) -> Iterator[Path]:
    """The files that are given to ``loadFromFile``, sought from the program's folder upwards."""
    for call in ast.walk(tree):
        match call:
            case ast.Call(ast.Attribute(attr="loadFromFile"), args, keywords):
                texts = sorted(
                    (node.lineno, node.col_offset, node.value)
                    for argument in (*args, *keywords)
                    for node in ast.walk(argument)
                    if isinstance(node, ast.Constant) and isinstance(node.value, str)
                )
                parts = [text for *_, text in texts]
                above = (*file.parents, Path())
                with contextlib.suppress(StopIteration, OSError, ValueError):
                    yield next(x for folder in above if (x := folder.joinpath(*parts)).is_file())


def read(file: Path) -> list[Finding]:
    """Every line that cannot be applied, and the hints among the others."""
    import poptorch
    from poptorch._options import config

    options, findings = poptorch.Options(), []
    for number, call in config.read_calls(file):
        try:
            config.apply_call(call, options.clone())  # A bad line must not spoil the next.
        except config.FAULTS as error:
            name = call.removeprefix("options.")
            findings.append(Finding(number, name, names.Kind.INVALID, config.explain(error)))
        else:
            config.apply_call(call, options)
            tree = ast.parse(f"import poptorch; options = poptorch.Options(); {call}")
            findings += [each._replace(line=number) for each in scan(tree)[0]]
    return findings
