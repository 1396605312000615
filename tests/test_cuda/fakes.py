"""Lets a step be traced for a GPU that is not there."""

import itertools

import torch
from torch.autograd.graph import get_gradient_edge


@torch.no_grad()
def differentiate(outputs, inputs, gradients, allow_unused):
    """``torch.autograd.grad`` without its engine, which asks the driver about streams."""
    incoming = {}

    def add(node, index, gradient):
        wanted = node._input_metadata[index]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        known = incoming.setdefault(node, {})
        known[index] = known[index] + gradient if index in known else gradient

    for output, gradient in zip(outputs, gradients, strict=True):
        add(*get_gradient_edge(output)[:2], gradient)
    while pending := [node for node in incoming if node.next_functions]:
        node = max(pending, key=lambda node: node._sequence_nr())
        given = incoming.pop(node)
        results = getattr(node, "apply", node)(*map(given.get, range(len(node._input_metadata))))
        results = results if isinstance(results, tuple) else (results,)
        edges = node.next_functions
        if hasattr(node, "needs_input_grad"):  # A Function of Python's answers for numbers too.
            edges = [edge for edge in edges if edge[0] is not None]
            results = itertools.compress(results, node.needs_input_grad)
        for (parent, index), result in zip(edges, results, strict=True):
            if parent is not None and result is not None:
                add(parent, index, result)
    return [incoming.get(get_gradient_edge(x).node, {}).get(0) for x in inputs]
