"""The full names of what a file has imported."""

import ast


class Aliases:
    def __init__(self, tree: ast.Module) -> None:
        self._imported: dict[str, str] = {}
        variables = set()
        for node in ast.walk(tree):
            match node:
                case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                    variables.add(name)
                case ast.Import(names=aliases):
                    for alias in aliases:
                        package = alias.name.partition(".")[0]
                        full = alias.name if alias.asname else package
                        self._imported[alias.asname or package] = full
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    for alias in aliases:
                        full = "" if level else f"{module}.{alias.name}"
                        self._imported[alias.asname or alias.name] = full
        self._imported |= dict.fromkeys(variables, "")

    def name_of(self, node: ast.expr) -> str:
        """Such as ``torch.nn.functional.relu`` for ``F.relu``. Empty if it may be a variable."""
        if isinstance(node, ast.Attribute):
            owner = self.name_of(node.value)
            return owner and f"{owner}.{node.attr}"
        return self._imported.get(node.id, "") if isinstance(node, ast.Name) else ""
