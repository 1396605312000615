"""The numbers of the GPU's rows: in Triton's interpreter, and on a GPU where there is one."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.test_kernels import test_attention_forms as forms
from tests.test_kernels.support import assert_within, bound, check_training, scrambled
from tests.test_kernels.test_attention import LOWEST, by_definition, draw_visible
from tremula.kernels.attention import Attention, Settings
from tremula.kernels.cuda import attention, output_layer

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning:triton"
)  # NumPy's, of masked lanes.


def draw_type(draw, device, row):
    """The interpreter has no bfloat16."""
    errors = {torch.float32: bound(row), torch.half: 3e-3}
    errors |= {torch.bfloat16: 2e-2} if device.type == "cuda" else {}
    return draw.choice(list(errors.items()))


def compare(function, definition, tensors, rest, device, error):
    """The result, and the gradients of ``tensors``. The definition runs in float64."""
    outcomes = []
    for compute, place, dtype in ((definition, "cpu", torch.float64), (function, device, None)):
        leaves = [x if x is None else x.detach().to(place, dtype).requires_grad_() for x in tensors]
        result = compute(*leaves, *(x.to(place) if torch.is_tensor(x) else x for x in rest))
        gradient = torch.arange(result.numel()).sin().half().view(result.shape).to(result)
        gradients = torch.autograd.grad(result, [x for x in leaves if x is not None], gradient)
        outcomes.append([result.detach().cpu(), torch.cat([x.cpu().flatten() for x in gradients])])
    for exact, found in zip(*outcomes, strict=True):
        assert_within(found, exact, error)


def check_output_layer(seed, device):
    draw = random.Random(seed)
    dtype, error = draw_type(draw, device, output_layer.NAME)
    rows, width, classes = draw.choice([1, 9]), draw.choice([3, 16]), draw.choice([2, 64, 9001])
    x = scrambled(draw, torch.randn(rows, width).to(dtype))
    weight = scrambled(draw, torch.randn(width, classes).div(width).to(dtype))
    bias = draw.choice([None, torch.randn(classes).to(dtype)])
    labels, ignored = torch.randint(classes, [rows]), draw.choice([-100, 1])
    labels[1::3] = ignored

    def definition(x, weight, bias, labels, ignored):
        logits = F.linear(x, weight.T, bias)
        return F.cross_entropy(logits, labels, ignore_index=ignored, reduction="none")

    rest = (labels, ignored)
    compare(output_layer.output_losses, definition, [x, weight, bias], rest, device, error)


def check_attention(seed, device):
    draw = random.Random(seed)
    dtype, error = draw_type(draw, device, attention.NAME)
    lanes, batch, key_heads, group = draw.sample([1, 1, 2, 2], 4)
    queries, keys = draw.choices([2, 17, 70], k=2)
    depth, value_depth = draw.choices([3, 16, 20], k=2)
    shape = lanes, batch, key_heads * group, queries, keys
    sizes = [(shape[2], queries, depth), (key_heads, keys, depth), (key_heads, keys, value_depth)]
    tensors = [scrambled(draw, torch.randn(lanes, batch, *size).to(dtype)) for size in sizes]
    bias = draw.choice([None, torch.randn([draw.choice([1, n]) for n in shape])])
    if draw.random() < 0.3:
        hidden = draw.choice([-math.inf, LOWEST])
        bias = torch.where(draw_visible(draw, shape), 0.0 if bias is None else bias, hidden)
    visible = draw.choice([None, draw_visible(draw, shape)])
    seeds = torch.randint(2**32, [lanes]) if seed % 4 else None
    settings = Settings(
        scale=depth**-0.5,
        causal=draw.random() < 0.4,
        fill=draw.choice([-math.inf, -math.inf, -1e9, -2.0]),
        threshold=draw.choice([0.1, 0.5, 0.9]),
        keeps_below=draw.random() < 0.5,
        boost=1 if seeds is None else 1.25,
    )
    rest = (visible, seeds, settings)
    compare(Attention.apply, by_definition, [*tensors, bias], rest, device, error)


CHECKS = {
    "output layer": (check_output_layer, [output_layer.CHECKED]),
    "attention": (check_attention, [attention.FORWARD, attention.BACKWARD]),
}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("row", CHECKS)
def test_any_sizes_strides_and_types(row, seed, device):
    torch.manual_seed(seed)
    check, kernels = CHECKS[row]
    check(seed, device)
    assert all(list(kernel.verdicts.values()) == [True] for kernel in kernels)


def wrong(results, *_):
    for result in results:
        result.zero_()


def failing(*_):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(("fault", "message"), [(wrong, "disagrees"), (failing, "shared memory")])
@pytest.mark.parametrize("row", CHECKS)
def test_a_faulty_kernel_gives_way_with_one_warning(row, fault, message, device, monkeypatch):
    check, kernels = CHECKS[row]
    for kernel in kernels:
        monkeypatch.setattr(kernel, "kernel", fault)
    with pytest.warns(UserWarning, match=message) as caught:
        [check(seed, device) for seed in [*range(12), 0]]
    assert len(caught) == 1


def test_an_overflow_reaches_the_loss_and_does_not_fail_the_check(device):
    x, weight = torch.ones(2, 3, device=device), torch.randn(3, 64, device=device)
    labels = torch.zeros(2, dtype=torch.int64, device=device)
    assert output_layer.output_losses(x * math.inf, weight, None, labels, -100).isnan().all()
    assert list(output_layer.CHECKED.verdicts.values()) == [True]


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(70, 8), nn.Linear(8, 70)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, labels):
        logits = self.head(self.embedding(tokens).tanh())[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_language_model_trains(accumulation, device):
    tokens = torch.randint(70, (4, 5))
    labels = tokens.where(tokens % 4 > 0, -100)
    check_training(LanguageModel(), (tokens, labels), [output_layer.NAME], accumulation)


@pytest.mark.cuda
def test_under_inductor(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cuda")
    tokens = torch.randint(70, (4, 5))
    check_training(LanguageModel(), (tokens, tokens), [output_layer.NAME], 2, "inductor")
    model = forms.Layer(forms.FORMS["trained bias"][1])
    check_training(model, forms.data(), [attention.NAME], 2, "inductor")


@pytest.mark.parametrize("form", ["trained bias", "filled finitely", "one key head", "stacked"])
def test_attention_trains(form, device):
    check_training(forms.Layer(forms.FORMS[form][1]), forms.data(), [attention.NAME], 2)


@pytest.mark.parametrize("form", ["kernel", "causal"])
def test_dropout_draws_the_same_numbers(form, device):
    model = forms.Layer(forms.DROPOUTS[form])
    assert attention.NAME in forms.with_and_without_kernels(model, forms.data())
