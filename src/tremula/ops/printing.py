"""Prints a tensor, and its gradient, from inside a running step."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from tremula.graph import Spec
from tremula.ops.host import host_call

_ELLIPSIS = "..."


@dataclass(frozen=True)
class Format:
    """How to lay a tensor out. A limit of 0 is no limit."""

    threshold: int = 1000
    """A tensor with more elements shows only ``edge_items`` at each end of each axis."""
    edge_items: int = 3
    line_width: int = 80
    digits: int = 4
    notation: Literal["auto", "fixed", "scientific", "none"] = "auto"
    separator: str = " "
    brackets: tuple[str, str] = ("[", "]")

    def render(self, x: Tensor) -> str:
        shortened = 0 < self.threshold < x.numel()
        pattern = self._pattern(x)

        def words(part: Tensor) -> Any:
            if part.dim() == 0:
                return format(part.item(), pattern)
            edge = self.edge_items
            if shortened and len(part) > 2 * edge:
                return [*map(words, part[:edge]), _ELLIPSIS, *map(words, part[len(part) - edge :])]
            return list(map(words, part))

        tree = words(x)
        aligned = self.digits and self.notation != "none"
        return self._nested(tree, 0, x.dim(), _widest(tree) if aligned else 0)

    def _pattern(self, x: Tensor) -> str:
        if not x.is_floating_point():
            return ""
        if not self.digits or self.notation == "none":
            return f".{self.digits or 6}g"
        sizes = x[x.isfinite() & (x != 0)].abs()
        low, high = (float(sizes.min()), float(sizes.max())) if sizes.numel() else (1.0, 1.0)
        whole = len(str(int(high)))
        unfit = whole > self.digits or low < 10.0 ** (whole - self.digits)
        if self.notation == "scientific" or (self.notation == "auto" and unfit):
            return f".{self.digits - 1}e"
        return f".{max(self.digits - whole, 0)}f"

    def _nested(self, tree: Any, depth: int, rank: int, width: int) -> str:
        indent, (opening, closing) = " " * depth, self.brackets
        if isinstance(tree, str):
            return indent + tree
        if depth < rank - 1:
            rows = [self._nested(row, depth + 1, rank, width) for row in tree]
            return "\n".join([indent + opening, *rows, indent + closing])
        lines = [indent + opening]
        for position, word in enumerate(tree):
            word = word if word == _ELLIPSIS else word.rjust(width)
            if position and 0 < self.line_width < len(lines[-1]) + len(word):
                lines[-1] = lines[-1].rstrip()
                lines.append(indent + "  ")
            lines[-1] += word + (self.separator if position < len(tree) - 1 else "")
        return "\n".join(lines) + closing


def _widest(tree: Any) -> int:
    if isinstance(tree, str):
        return 0 if tree == _ELLIPSIS else len(tree)
    return max(map(_widest, tree), default=0)


def _printed(x: Tensor, title: str, layout: Format) -> Tensor:
    def show(real: Tensor) -> list[Tensor]:
        print(f"{title}: " * bool(title) + layout.render(real), file=sys.stderr, flush=True)
        return [real.clone()]

    return host_call(show, [x], [Spec(tuple(x.shape), x.dtype)])[0]


class _Print(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, title: str, gradient_title: str | None, layout: Format
    ) -> Tensor:
        context.settings = (gradient_title, layout)
        return _printed(x, title, layout)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        title, layout = context.settings
        return gradient if title is None else _printed(gradient, title, layout), None, None, None


def print_tensor(
    x: Tensor, title: str, gradient: bool, layout: Format, gradient_title: str | None = None
) -> Tensor:
    """``x``, printed to standard error whenever the result is needed."""
    if gradient_title is None:
        gradient_title = f"{title}_gradient"
    return _Print.apply(x, title, gradient_title if gradient else None, layout)
