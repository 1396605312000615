"""``CPU`` and ``ipu_print_tensor``: Python that runs while the model does."""

import numpy as np
import pytest
import torch
from torch import nn

import poptorch
from tests.test_poptorch.support import Regression, assert_same_weights, batch, eager_steps, twins


def test_a_cpu_op_sees_each_micro_batch_of_each_replica():
    seen = []

    def ranks(x, y):
        seen.append(x.tolist())
        return torch.from_numpy(np.argsort(x.numpy(), axis=1)), x.max().item() * y

    def model(x):
        order, scaled = poptorch.CPU(ranks, "ranks")(x + 1, x)
        return order, scaled * 2

    x = torch.randn(6, 3)
    options = poptorch.Options().deviceIterations(3).replicationFactor(2)
    compiled = poptorch.inferenceModel(model, options)
    compiled.compile(x)
    seen.clear()
    order, scaled = compiled(x)
    assert seen == (x + 1).unsqueeze(1).tolist()
    assert order.tolist() == x.argsort(1).tolist()
    torch.testing.assert_close(scaled, 2 * x * (x + 1).amax(1, keepdim=True))


def test_a_module_on_the_cpu_uses_its_present_weights():
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 3)
            self.lookup = poptorch.CPU(self.table, "table")

        def forward(self, index):
            return self.lookup(index) * 2

    model, index = Split(), torch.tensor([4, 0])
    compiled = poptorch.inferenceModel(model)
    for _ in range(2):
        torch.testing.assert_close(compiled(index), model.table.weight[index] * 2)
        model.table.weight.add_(1)


def test_a_cpu_op_can_prepare_training_data_but_passes_no_gradient():
    class Prepared(Regression):
        def forward(self, x, target):
            return super().forward(poptorch.CPU(lambda x: x.flip(1), "flip")(x), target)

    class Blocked(Regression):
        def forward(self, x, target):
            return poptorch.identity_loss(poptorch.CPU(torch.sin, "sin")(self.first(x)), "sum")

    model, reference = twins(Prepared)
    poptorch.trainingModel(model)(*batch())
    eager_steps(reference)
    assert_same_weights(model, reference)
    with pytest.raises(poptorch.Error, match="No gradient can pass"):
        poptorch.trainingModel(Blocked())(*batch())


def test_a_failure_on_the_host_reaches_the_caller_and_the_model_survives():
    def checked(x):
        if x.isnan().any():
            raise KeyError("not a number")
        return x[x >= 0]

    compiled = poptorch.inferenceModel(lambda x: poptorch.CPU(checked, "check")(x) + 1)
    with pytest.raises(KeyError, match="not a number"):
        compiled(torch.tensor([1.0, torch.nan]))
    with pytest.raises(poptorch.Error, match="shapes never change"):
        compiled(torch.tensor([1.0, -1.0]))
    assert compiled(torch.tensor([1.0, 2.0])).tolist() == [2, 3]


@pytest.mark.parametrize("gradient", [True, False])
def test_printing_shows_values_and_gradients_and_changes_neither(gradient, capsys):
    class Printing(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor([1.0, 2.0]))

        def forward(self, x):
            product = poptorch.ipu_print_tensor(self.weight * x, "product", gradient)
            return poptorch.identity_loss(product**2, "sum")

    model = Printing()
    poptorch.trainingModel(model)(torch.tensor([1.5, 2.0]))
    printed = [line for line in capsys.readouterr().err.splitlines() if "product" in line]
    assert (
        printed == ["product: (1.500, 4.000)", "product_gradient: (3.000, 8.000)"][: 1 + gradient]
    )
    torch.testing.assert_close(model.weight.data, torch.tensor([1 - 0.045, 2 - 0.16]))


@pytest.mark.parametrize(
    ("tensor", "settings", "text"),
    [
        (torch.arange(9), {"summarise_threshold": 5, "edge_items": 2}, "(0, 1, ..., 7, 8)"),
        (torch.tensor([1e-6, 1.0]), {"digits": 2}, "(1.0e-06, 1.0e+00)"),
        (torch.tensor([0.25]), {"digits": 3, "float_format": "scientific"}, "(2.50e-01)"),
        (
            torch.eye(2).int(),
            {"separator": " ", "open_bracket": "[", "close_bracket": "]"},
            "[\n [1 0]\n [0 1]\n]",
        ),
    ],
)
def test_print_formats(tensor, settings, text, capsys):
    poptorch.inferenceModel(lambda x: poptorch.ipu_print_tensor(x, **settings))(tensor)
    assert capsys.readouterr().err == text + "\n"


def test_compiled_code_calls_the_host_and_is_cached_apart_from_the_function(tmp_path):
    def compiled(function):
        def model(x):
            (y,) = poptorch.cond(x.sum() > 0, poptorch.CPU(function, "f"), [x], torch.neg, [x])
            return poptorch.for_loop(2, torch.tanh, [y])[0]

        options = poptorch.Options().deviceIterations(3).enableExecutableCaching(tmp_path)
        options.Tremula.backend("inductor")
        return poptorch.inferenceModel(model, options)

    x, entries = torch.tensor([[1.0, 2], [-3, 1], [0, 4]]), []
    for function in (torch.sin, torch.cos):
        model, expected = compiled(function), torch.where(x.sum(1, True) > 0, function(x), -x)
        torch.testing.assert_close(model(x), expected.tanh().tanh())
        assert model.summary().backend == "inductor"
        (folder,) = tmp_path.iterdir()  # All that the user's folder gains.
        entries.append(set(folder.iterdir()))
    assert entries[0] and entries[0] == entries[1]
