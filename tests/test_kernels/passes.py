"""Runs a function of tensors as a routine, on the direct back end."""

from typing import NamedTuple

import torch

from tremula._torch.functional import functionalize, without_autograd
from tremula._torch.tracing import CPU, Tracer
from tremula.backends import direct
from tremula.graph import Key, Spec, new_bytes
from tremula.kernels.choice import Chooser
from tremula.kernels.elementwise.passes import fused_pass
from tremula.transforms.routine import Routine

ROW = "element-wise pass"


class Outcome(NamedTuple):
    results: list
    operators: list
    """Those that allocate."""

    @property
    def is_one_pass(self):
        return self.operators == [fused_pass]


def routine_of(function, inputs, written=()):
    """The first results are the new values of the inputs at the positions ``written``."""
    tracer = Tracer()
    specs = {Key("input", at): Spec.of(x) for at, x in enumerate(inputs)}
    with tracer.active():
        results = function(*(tracer.input(key, spec) for key, spec in specs.items()))
        results = [results] if isinstance(results, torch.Tensor) else list(results)
    writes = tuple(Key("input", at) for at in written)
    others = tuple(Key("result", at) for at in range(len(results) - len(writes)))
    graph = functionalize(tracer.finish(dict(zip(writes + others, results, strict=True)), False))
    specs |= {key: Spec.of(x) for key, x in graph.constants.items()}
    return Routine("test", graph, CPU, specs, writes, others, Chooser(CPU)).for_direct


def run(function, *inputs, written=()):
    routine = routine_of(function, inputs, written)
    with without_autograd():
        results = direct.build(routine)([*inputs, *routine.graph.constants.values()])
    return Outcome(list(results), [n.target for n in routine.graph.nodes if new_bytes(n)])


def with_gradients(function):
    """Takes the result's gradient and then the operands. Gives the result, and their gradients."""

    def both(gradient, *operands):
        leaves = [x.detach().requires_grad_() for x in operands]
        y = function(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, gradient)]

    return both


def in_float64(function, *inputs):
    results = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    return [results] if isinstance(results, torch.Tensor) else list(results)
