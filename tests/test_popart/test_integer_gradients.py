"""Anchored gradients of integer tensors, against PyTorch's in double precision."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import popart
from tests.test_popart.support import step, training

X = np.array([[4, -7, 2], [9, 3, 5]], np.int32)
ANCHORS = ["Gradient___x", "Gradient___Mul:0", "ReduceMedian:0"]


def session_of(finish):
    builder = popart.Builder()
    x = builder.addInputTensor("INT32", X.shape, "x")
    square = builder.aiOnnx.mul([x, x])
    median, index = builder.aiGraphcore.reducemedian([square], axes=[1], keepdims=0)
    last = finish(builder, median, index)
    loss = builder.aiGraphcore.identityloss([last], popart.ReductionType.Sum)
    return training(SimpleNamespace(proto=builder.getModelProto(), loss=loss), anchors=ANCHORS)


def mean(builder, median, index):
    return builder.aiGraphcore.identityloss([median], popart.ReductionType.Mean)


@pytest.mark.parametrize(("finish", "factor"), [(lambda _, x, i: x, 1), (mean, 0.5)])
def test_an_integer_has_its_gradient_truncated(finish, factor):
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    square = x * x
    median = square.median(1).values
    expected = [*torch.autograd.grad(factor * median.sum(), [x, square]), median.detach()]
    found = step(session_of(finish), X)
    for name, wanted in zip(ANCHORS, expected, strict=True):
        assert found[name].dtype == np.int32 and found[name].tolist() == wanted.trunc().tolist()


@pytest.mark.parametrize(
    "finish",
    [
        lambda _, x, index: index,
        lambda builder, x, _: builder.aiOnnx.div([x, x]),
        lambda builder, x, _: builder.aiOnnx.cast([x], "FLOAT"),
    ],
)
def test_an_index_a_quotient_or_a_cast_passes_no_gradient(finish):
    with pytest.raises(popart.popart_exception, match="has no gradient"):
        session_of(finish)
