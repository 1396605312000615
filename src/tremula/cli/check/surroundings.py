"""Finds what a program meets outside the SDK: today's libraries, and ones built for Poplar."""

import ast
import re
from collections.abc import Collection

from tremula.cli.check import installed, names, operators
from tremula.cli.check.aliases import Aliases
from tremula.cli.check.scan import Finding

_SKIPPED = "If this library links to Poplar, it cannot load, and must be skipped."
_LOADERS = {
    "ctypes.CDLL",
    "ctypes.cdll.LoadLibrary",
    "torch.ops.load_library",
    "examples_utils.load_lib",
    "examples_utils.load_lib_utils.load_lib",
}
_PICKLES = (
    "If the file holds settings, graphs or NumPy's numbers, today's PyTorch refuses it. "
    "Other objects need TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1, and a file that you trust."
)
_CATCHING = {"ImportError", "ModuleNotFoundError", "AttributeError", "Exception", "BaseException"}


def scan(tree: ast.Module, aliases: Aliases, own_modules: Collection[str]) -> list[Finding]:
    scanner = _Scanner(aliases, own_modules)
    scanner.visit(tree)
    return scanner.findings


def supplied(tree: ast.Module) -> set[str]:
    """The operators and whole libraries in ``torch.ops`` that a file defines or makes static."""
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(function, [ast.Constant(str(text)), *_]):
                if re.fullmatch(r"\w+::\w+", text) or "Library" in _words(function):
                    found.add(f"torch.ops.{text.replace('::', '.')}")
            case ast.alias(name=str(module)) | ast.ImportFrom(module=str(module)):
                if module.partition(".")[0] == "poptorch_geometric":
                    found |= operators.SEARCHES
    return found


class _Scanner(ast.NodeVisitor):
    def __init__(self, aliases: Aliases, own_modules: Collection[str]) -> None:
        self.findings: list[Finding] = []
        self._own_modules = own_modules
        self._name_of = aliases.name_of
        self._optional = False
        """Whether the program expects that a name here may be missing."""

    def visit_Try(self, node: ast.Try) -> None:
        caught = [handler.type for handler in node.handlers]
        guarded = any(kind is None or _words(kind) & _CATCHING for kind in caught)
        self._visit_all([*node.body, *node.handlers, *node.orelse], guarded)
        self._visit_all(node.finalbody, False)

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        words = " ".join(_words(node.test)).lower()
        guarded = any(sign in words for sign in ("type_checking", "version", "hasattr"))
        self._visit_all([*node.body, *node.orelse], guarded)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._use(alias.name, alias.lineno)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in () if node.level else node.names:
            self._use(f"{node.module}.{alias.name}".removesuffix(".*"), alias.lineno)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if name := self._name_of(node if isinstance(node.ctx, ast.Load) else node.value):
            self._use(name, node.lineno)
        else:
            self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        function = self._name_of(node.func)
        if function in _LOADERS and not _is_system_library(node):
            self.findings.append(Finding(node.lineno, function, names.Kind.RUN, _SKIPPED))
        elif function == "torch.load" and all(k.arg != "weights_only" for k in node.keywords):
            self.findings.append(Finding(node.lineno, function, names.Kind.RUN, _PICKLES))
        self.generic_visit(node)

    def _visit_all(self, nodes: Collection[ast.AST], optional: bool) -> None:
        before, self._optional = self._optional, self._optional or optional
        for node in nodes:
            self.visit(node)
        self._optional = before

    def _use(self, name: str, line: int) -> None:
        if self._optional or names.is_sdk(name) or name.partition(".")[0] in self._own_modules:
            return
        if operator := re.match(r"torch\.ops\.(\w+)\.(\w+)", name):
            if verdict := operators.judge_library(operator[1], operator[2]):
                self.findings.append(Finding(line, operator[0], *verdict))
        elif found := installed.judge(name):
            self.findings.append(Finding(line, found[0], *found[1]))


def _words(node: ast.expr) -> set[str]:
    parts = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    return {part.id if isinstance(part, ast.Name) else part.attr for part in parts}


def _is_system_library(call: ast.Call) -> bool:
    match call.args:
        case [ast.Constant(value=name), *_]:
            return name is None or (str(name).startswith("lib") and "/" not in str(name))
    return False
