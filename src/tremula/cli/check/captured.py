"""Finds what a static graph cannot express, in ``forward`` and what it calls in the same file.

Only values that come from ``forward``'s arguments count, since constants are known at capture.
"""

import ast
from collections.abc import Iterable

from tremula.cli.check import operators
from tremula.cli.check.aliases import Aliases
from tremula.cli.check.names import Kind, Verdict
from tremula.cli.check.scan import Finding

_CALLED_BY = {"propagate": ("message", "aggregate", "update", "message_and_aggregate")}
"""The methods that an inherited one calls."""
_OF_SHAPE = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "len", "isinstance"}
_OF_SHAPE |= {f"new_{kind}" for kind in ("zeros", "ones")} | {"zeros_like", "ones_like"}
_READS = Verdict(
    Kind.DYNAMIC,
    "It reads a tensor's value, but forward() runs once, when values are unknown. "
    "Choose with torch.where(), or return the tensor and read it outside.",
)
_MASKED = Verdict(Kind.DYNAMIC, f"How much a mask selects depends on values. {operators.STATIC}")
_Functions = dict[str, ast.FunctionDef]


def scan(tree: ast.Module, aliases: Aliases) -> list[Finding]:
    findings: list[Finding] = []
    functions = _defined(tree.body)
    for kind in ast.walk(tree):
        if isinstance(kind, ast.ClassDef) and kind.bases:
            methods = _defined(kind.body)
            work = [methods["forward"]] if "forward" in methods else []
            for function in work:  # It grows.
                reader = _Reader(function, aliases, functions, methods)
                findings += reader.findings
                work += [callee for callee in dict.fromkeys(reader.callees) if callee not in work]
    return list(dict.fromkeys(findings))


def _defined(body: Iterable[ast.stmt]) -> _Functions:
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef)}


class _Reader(ast.NodeVisitor):
    """Reads one function from top to bottom."""

    def __init__(
        self, function: ast.FunctionDef, aliases: Aliases, others: _Functions, methods: _Functions
    ) -> None:
        self.findings: list[Finding] = []
        self.callees: list[ast.FunctionDef] = []
        self._aliases, self._functions, self._methods = aliases, others, methods
        arguments = (node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))
        self._varying = set(arguments) - {"self", "cls"}
        self._masks: set[str] = set()
        self._has_ctc = any("ctc" in _last(node).lower() for node in ast.walk(function))
        self._visit_all(function.body)

    def _visit_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        varies, is_mask = self._varies(node.value), self._is_mask(node.value)
        for target in node.targets:
            names = {part.id for part in ast.walk(target) if isinstance(part, ast.Name)} - {"self"}
            if isinstance(target, ast.Name | ast.Tuple):
                self._varying = self._varying | names if varies else self._varying - names
                self._masks = self._masks | names if is_mask else self._masks - names

    def visit_For(self, node: ast.For) -> None:
        self.visit(ast.Assign([node.target], node.iter))
        self._visit_all([*node.body, *node.orelse])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Subscript):
            self._read_subscript(node.target)
        self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert | ast.Raise) -> None:
        """Capture assumes that the model's own checks pass."""

    visit_Raise = visit_Assert

    def visit_If(self, node: ast.If) -> None:
        match node.test:
            case ast.Call(func=function) if _last(function) == "isRunningOnIpu":
                return self._visit_all(node.body)
            case ast.UnaryOp(ast.Not(), ast.Call(func=f)) if _last(f) == "isRunningOnIpu":
                return self._visit_all(node.orelse)
        if not any(isinstance(part[-1], ast.Raise) for part in (node.body, node.orelse) if part):
            self.visit(node.test)
            for part in ast.walk(node.test):
                match part:
                    case ast.Call(ast.Attribute(attr="any" | "all" as name)) if self._varies(part):
                        self._report(part, f"if Tensor.{name}()", _READS)
        return self._visit_all([*node.body, *node.orelse])

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if isinstance(node.ctx, ast.Load):
            self._read_subscript(node)
        self.generic_visit(node)

    def _read_subscript(self, node: ast.Subscript) -> None:
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if any(map(self._is_mask, items)):
            self._report(node, "Tensor[mask]", _MASKED)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        if not self._varies(node):
            return
        match node.func:
            case ast.Attribute(ast.Name("self"), name):
                called = (name, *_CALLED_BY.get(name, ()))
                self.callees += [self._methods[each] for each in called if each in self._methods]
            case ast.Name(name) if name in self._functions:
                self.callees.append(self._functions[name])
            case function if name := self._aliases.name_of(function):
                self._judge(node, name, None)
            case ast.Attribute(owner, "item" | "tolist" | "numpy" as name) if self._varies(owner):
                self._report(node, f"Tensor.{name}", _READS)
            case ast.Attribute(owner, name):
                self._judge(node, f"torch.{name}", owner)

    def _judge(self, call: ast.Call, function: str, owner: ast.expr | None) -> None:
        name = function.rpartition(".")[2]
        match name, owner or next(iter(call.args), None):
            case "nonzero", ast.Compare(_, [ast.GtE()], [ast.Constant(0)]):
                return  # Capture assumes that every example has a label.
            case "masked_select", _ if self._has_ctc:
                return  # It may choose the labels of a CTC loss.
        if verdict := operators.judge_call(function, call, owner is not None):
            self._report(call, f"Tensor.{name}" if owner else function, verdict)

    def _report(self, node: ast.expr, name: str, verdict: Verdict) -> None:
        self.findings.append(Finding(node.lineno, name, *verdict))

    def _varies(self, node: ast.AST) -> bool:
        if _last(node.func if isinstance(node, ast.Call) else node) in _OF_SHAPE:
            return False
        if isinstance(node, ast.Name):
            return node.id in self._varying
        return any(map(self._varies, ast.iter_child_nodes(node)))

    def _is_mask(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name):
                return name in self._masks
            case ast.Compare(ops=[test]):
                is_python = isinstance(test, ast.Is | ast.IsNot | ast.In | ast.NotIn)
                return not is_python and self._varies(node)
            case ast.UnaryOp(ast.Invert(), operand):
                return self._varies(operand)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
                return self._is_mask(left) or self._is_mask(right)
            case ast.Call(ast.Attribute(attr="bool" | "eq" | "ne" | "gt" | "ge" | "lt" | "le")):
                return self._varies(node)
        return False


def _last(node: ast.AST) -> str:
    """The last part of a dotted name."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
