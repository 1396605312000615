"""Finds what follows a product or a convolution, and can be done before its result is stored."""

import math
from typing import NamedTuple

import torch
from torch import fx

from tremula.graph import family_of, value
from tremula.kernels.chains.operators import Activation, Kind
from tremula.kernels.chains.patterns import activation_at
from tremula.kernels.rows import Site, are_float32, arguments

aten = torch.ops.aten
_RESHAPES = (aten.reshape, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)


def next_reader(site: Site, node: fx.Node, axes: int) -> tuple[fx.Node, fx.Node] | None:
    """The only reader, past views that keep the last ``axes``, and the view that it reads."""
    kept = value(node).shape[-axes:]
    while user := site.only_user(node):
        if family_of(user) not in _RESHAPES:
            return user, node
        if value(user).shape[-axes:] != kept:
            break
        node = user
    return None


class Epilogue(NamedTuple):
    result: fx.Node
    addend: fx.Node | None = None
    activation: Activation = Activation()

    @property
    def bytes_saved(self) -> int:
        return 2 * value(self.result).nbytes * (bool(self.addend) + bool(self.activation.kind))


def with_sum(site: Site, node: fx.Node, axes: int) -> Epilogue:
    total, own = next_reader(site, node, axes) or (node, node)
    if total is not node and total.target is aten.add.Tensor and not total.kwargs:
        for other in total.all_input_nodes:
            # Of two results that meet in a sum, the later one takes it.
            if other < own and value(other).shape == value(own).shape and are_float32(other):
                return Epilogue(total, other)
    return Epilogue(node)


def with_activation(site: Site, found: Epilogue, axes: int) -> Epilogue:
    if (pair := next_reader(site, found.result, axes)) and (activation := _activation(pair[0])):
        return Epilogue(pair[0], found.addend, activation)
    return found


def _activation(node: fx.Node) -> Activation | None:
    if node.target is not aten.clamp.default:
        return activation_at(node)
    a = arguments(node)
    low = -math.inf if a["min"] is None else float(a["min"])
    high = math.inf if a["max"] is None else float(a["max"])
    return Activation(int(Kind.CLAMP), low, high) if low <= high else None
