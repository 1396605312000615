"""Finds the SDK's names in a syntax tree.

It follows imports, assignments and annotations, which is enough to know that ``opts`` is a
``poptorch.Options``. On any other object it recognises only the SDK's distinctive members.
"""

import ast
from collections import ChainMap
from typing import NamedTuple

from tremula.cli.check import names

_Scope = ChainMap[str, str | None]
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Finding(NamedTuple):
    line: int
    name: str
    kind: names.Kind
    note: str


def scan(tree: ast.Module) -> tuple[list[Finding], set[str]]:
    """The findings, and the names of the custom operators that the file supplies."""
    scanner = _Scanner()
    scanner.visit(tree)
    while scanner.functions:
        scanner.enter(*scanner.functions.pop(0))
    return list(dict.fromkeys(scanner.findings)), scanner.registered


class _Scanner(ast.NodeVisitor):
    """Visiting an expression gives the SDK's name for it, or None."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.registered: set[str] = set()
        self.functions: list[tuple[_Function, _Scope]] = []
        """Bodies wait until the code around them has been read, as they do when it runs."""
        self._scope: _Scope = ChainMap()
        self._fields: dict[str, str | None] = {}
        """What ``self.options`` and the like were given, anywhere in the file."""
        self._uses_sdk = False

    def enter(self, function: _Function, outer: _Scope) -> None:
        self._scope = outer.new_child()
        for argument in ast.iter_child_nodes(function.args):
            if isinstance(argument, ast.arg):
                annotation = argument.annotation
                self._scope[argument.arg] = self.visit(annotation) if annotation else None
            else:
                self.visit(argument)
        for node in function.body if isinstance(function.body, list) else [function.body]:
            self.visit(node)

    def _defer(self, node: _Function) -> None:
        self.functions.append((node, self._scope))
        if not isinstance(node, ast.Lambda):
            for decorator in node.decorator_list:
                self.visit(decorator)
            self._scope[node.name] = None

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = _defer

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer, self._scope = self._scope, self._scope.new_child()
        first = len(self.functions)
        self.generic_visit(node)
        self.functions[first:] = [(method, outer) for method, _ in self.functions[first:]]
        self._scope = outer
        outer[node.name] = None

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module, package = self._import(alias.name, alias.lineno), alias.name.partition(".")[0]
            if alias.asname:
                self._scope[alias.asname] = module
            else:
                self._scope[package] = module and names.canonical(package)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = None if node.level else self._import(node.module or "", node.lineno)
        for alias in node.names:
            if alias.name != "*":
                name = module and self._use(f"{module}.{alias.name}", alias.lineno)
                self._scope[alias.asname or alias.name] = name
            elif module:
                self._scope.update({each: f"{module}.{each}" for each in names.members(module)})

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._bind(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        declared = self.visit(node.annotation)
        self._bind(node.target, (node.value and self.visit(node.value)) or declared)

    def visit_Name(self, node: ast.Name) -> str | None:
        if isinstance(node.ctx, ast.Store):
            self._scope[node.id] = None
        return self._scope.get(node.id)

    def visit_Attribute(self, node: ast.Attribute, called: bool = False) -> str | None:
        line = node.end_lineno or node.lineno
        if owner := self.visit(node.value):
            return self._use(f"{owner}.{node.attr}", line, called)
        if node.attr == "_Popart":
            return f"{names.OPTIONS}.Popart"
        use = "()" if called else "=" if isinstance(node.ctx, ast.Store) else ""
        if self._uses_sdk and (guess := names.DISTINCTIVE.get(node.attr + use)):
            return self._use(guess, line)
        return self._fields.get(_field(node))

    def visit_Call(self, node: ast.Call) -> str | None:
        if isinstance(node.func, ast.Attribute):
            function = self.visit_Attribute(node.func, called=True)
        elif function := self.visit(node.func):
            self._use(function, node.lineno)
        for argument in (*node.args, *node.keywords):
            self.visit(argument)
        self._read_arguments(function, node)
        return function and names.result_of(function)

    def _read_arguments(self, function: str | None, call: ast.Call) -> None:
        """Session options and custom operators are named by strings."""
        line = call.func.end_lineno or call.lineno
        if function == f"{names.OPTIONS}.Popart.set":
            if (key := _text(call, 0, "key")) and (verdict := names.judge_key(key)):
                self.findings.append(Finding(line, f"{function}({key!r})", *verdict))
        elif function == f"{names.OPTIONS}.from_json":
            if (text := _text(call, 0, "string")) and (verdict := names.judge_json(text)):
                self.findings.append(Finding(line, function, *verdict))
        elif function in ("poptorch.custom_op", "poptorch.registerCustomOp"):
            is_use = function == "poptorch.custom_op"
            name, domain = _text(call, int(is_use), "name"), _text(call, is_use + 1, "domain")
            if name and domain:
                label = f"poptorch.custom_op({name!r}, {domain!r})"
                if not is_use:
                    self.registered.add(label)
                elif verdict := names.judge_operator(name, domain):
                    self.findings.append(Finding(line, label, *verdict))

    def _bind(self, target: ast.expr, value: str | None) -> None:
        self.visit(target)
        if isinstance(target, ast.Name):
            self._scope[target.id] = value
        elif isinstance(target, ast.Attribute) and value and _field(target):
            self._fields[_field(target)] = value

    def _import(self, module: str, line: int) -> str | None:
        if not names.is_sdk(module):
            return None
        self._uses_sdk = True
        name: str | None = ""
        for part in module.split("."):
            if name is not None:
                name = self._use(f"{name}.{part}" if name else part, line)
        return name

    def _use(self, name: str, line: int, called: bool = False) -> str | None:
        """Note a use. What lies inside a name that fails is not looked at."""
        name = names.canonical(name)
        if verdict := names.judge(name, called):
            self.findings.append(Finding(line, name, *verdict))
        return None if verdict and verdict.kind in names.FAILING else name


def _field(node: ast.Attribute) -> str:
    return f"{node.value.id}.{node.attr}" if isinstance(node.value, ast.Name) else ""


def _text(call: ast.Call, position: int, keyword: str) -> str | None:
    """An argument, if it is a literal string."""
    named = [each.value for each in call.keywords if each.arg == keyword]
    match [*call.args[position : position + 1], *named]:
        case [ast.Constant(value=str(text))]:
            return text
    return None
