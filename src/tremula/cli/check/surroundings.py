"""Finds what a program meets outside the SDK: today's libraries, and ones built for Poplar."""

import ast
from collections.abc import Collection

from tremula.cli.check import installed, names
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


def scan(tree: ast.Module, own_modules: Collection[str]) -> list[Finding]:
    scanner = _Scanner(tree, own_modules)
    scanner.visit(tree)
    return scanner.findings


class _Scanner(ast.NodeVisitor):
    def __init__(self, tree: ast.Module, own_modules: Collection[str]) -> None:
        self.findings: list[Finding] = []
        self._own_modules = own_modules
        self._imported: dict[str, str] = {}
        self._optional = False
        """Whether the program expects that a name here may be missing."""
        self._variables = {
            node.arg if isinstance(node, ast.arg) else node.id
            for node in ast.walk(tree)
            if isinstance(node, ast.arg)
            or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        }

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
            package = alias.name.partition(".")[0]
            self._imported[alias.asname or package] = alias.name if alias.asname else package
            self._use(alias.name, alias.lineno)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            if node.level:
                self._imported.pop(alias.asname or alias.name, None)
            else:
                name = f"{node.module}.{alias.name}".removesuffix(".*")
                self._imported[alias.asname or alias.name] = name
                self._use(name, alias.lineno)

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

    def _name_of(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            owner = self._name_of(node.value)
            return owner and f"{owner}.{node.attr}"
        if isinstance(node, ast.Name) and node.id not in self._variables:
            return self._imported.get(node.id, "")
        return ""

    def _use(self, name: str, line: int) -> None:
        if self._optional or names.is_sdk(name) or name.partition(".")[0] in self._own_modules:
            return
        if found := installed.judge(name):
            self.findings.append(Finding(line, found[0], *found[1]))


def _words(node: ast.expr) -> set[str]:
    parts = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    return {part.id if isinstance(part, ast.Name) else part.attr for part in parts}


def _is_system_library(call: ast.Call) -> bool:
    match call.args:
        case [ast.Constant(value=name), *_]:
            return name is None or (str(name).startswith("lib") and "/" not in str(name))
    return False
