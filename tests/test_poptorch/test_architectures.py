"""Common architectures, and the forms that they need, train as they do in eager PyTorch."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import poptorch
from tests.test_poptorch.architectures import CASES, TEXT

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Loss(nn.Module):
    def __init__(self, inner, function=lambda model, **inputs: model(**inputs).loss):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *args, **kwargs):
        return poptorch.identity_loss(self.function(self.inner, *args, **kwargs), "sum")


def assert_trains_like_eager(model, micro_batches):
    """One update from two micro-batches of keyword arguments. Returns the wrapper."""
    reference = copy.deepcopy(model)
    for inputs in micro_batches:
        (reference(**inputs) / len(micro_batches)).backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    options = poptorch.Options()
    options.Training.gradientAccumulation(len(micro_batches))
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=0.1))
    trainer(
        **{
            name: torch.cat([each[name] for each in micro_batches]) if torch.is_tensor(x) else x
            for name, x in micro_batches[0].items()
        }
    )
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **CLOSE)
    return trainer


@pytest.mark.parametrize("name", CASES)
def test_architecture(name):
    (model, first), (_, second) = CASES[name](), CASES[name]()
    assert_trains_like_eager(Loss(model.train()), [first, second])


def test_a_returned_cache_holds_each_calls_tensors():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).eval()
    wrapper, batches = poptorch.inferenceModel(model), torch.randint(30, (2, 2, 6))
    caches = [wrapper(ids, use_cache=True).past_key_values for ids in batches]
    for ids, cache in zip(batches, caches, strict=True):
        (expected,), (actual,) = model(ids, use_cache=True).past_key_values.layers, cache.layers
        torch.testing.assert_close((actual.keys, actual.values), (expected.keys, expected.values))


def packed(layer, x, lengths, total_length=None):
    sequences = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    y, last = layer(sequences)
    y, counts = pad_packed_sequence(y, True, 0.5, total_length)
    return (y.sin().mean((1, 2)) / counts).sum() + last[0].square().sum()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("longest", "total_length"), [(5, None), (4, 5), (4, 7)])
def test_packed_sequences_of_any_lengths(kind, longest, total_length):
    batches = []
    for lengths in torch.tensor([[2, longest, 3], [longest, 1, 1]]):
        x = torch.randn(3, 5, 2).masked_fill((torch.arange(5) >= lengths[:, None])[..., None], 9)
        batches.append({"x": x, "lengths": lengths, "total_length": total_length})
    assert_trains_like_eager(Loss(kind(2, 3, 2, bidirectional=True), packed), batches)


@pytest.mark.parametrize(
    ("function", "lengths", "message"),
    [
        (packed, [4, 2], "total_length"),
        (packed, [5, 0], "from 1 to 5"),
        (packed, [6, 1], "from 1 to 5"),
        (lambda _, x, n: pack_padded_sequence(x, n, True).data.mean(), [5, 2], "PackedSequence"),
        (lambda _, x, n: x * len(pack_padded_sequence(x, n, True).data), [5, 2], "PackedSequence"),
        (lambda _, x, n: n.masked_select(n > 2).float(), [5, 2], "masked_select"),
    ],
)
def test_padding_is_never_seen(function, lengths, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(Loss(nn.GRU(2, 3), function))(
            torch.ones(2, 5, 2), torch.tensor(lengths)
        )


def raising(x):
    if x.min() < 0 or (x > 100).any().item():
        raise ValueError("bad" if len(x) else "worse")


def raising_otherwise(x):
    if (x >= 0).all():
        return
    raise ValueError


def raising_unless_equal(x):
    if not torch.equal(x, x.abs()):
        raise ValueError


@pytest.mark.parametrize(
    "check",
    [
        *(raising, raising_otherwise, raising_unless_equal),
        lambda x: torch._assert((x >= 0).all(), "bad"),
        lambda x: torch._check_tensor_all(x >= 0),
        lambda x: torch.linalg.cholesky(x[0].diag()),
        lambda x: x[(x.long() >= 0).nonzero(as_tuple=True)],
    ],
)
def test_a_models_own_check_runs_on_each_call(check):
    def forward(layer, x):
        check(x)
        return layer(x).square()

    model = Loss(nn.Linear(2, 2), forward)
    trainer = assert_trains_like_eager(model, [{"x": torch.rand(1, 2)}, {"x": torch.rand(1, 2)}])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(poptorch.Error, match=r"(?s)(check|negative|positive).*test_architectures"):
        trainer(x=torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    trainer.copyWeightsToHost()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_check_in_a_branch_counts_only_if_that_is_taken():
    def checked(x):
        raising(x)
        return x + 1

    branching = poptorch.inferenceModel(lambda on, x: poptorch.cond(on, checked, [x], abs, [x])[0])
    assert branching(torch.tensor(False), torch.tensor([-3.0])) == 3
    with pytest.raises(poptorch.Error, match="fails a check"):
        branching(torch.tensor(True), torch.tensor([-3.0]))


def peak_bytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_save_memory(reentrant):
    def peak(run):
        blocks = [nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)) for _ in range(6)]
        model, x = Loss(nn.Sequential(nn.Linear(8, 8), *blocks), run), torch.randn(512, 8)
        trainer = assert_trains_like_eager(model, [{"x": x}])
        return peak_bytes(lambda: trainer(x=x))

    def saving(layers, x):
        return checkpoint_sequential(layers[1:], 6, layers[0](x), use_reentrant=reentrant).mean()

    assert peak(saving) < 0.5 * peak(lambda layers, x: layers(x).mean())


def test_a_checkpoint_repeats_its_dropout():
    def forward(layer, x):
        y = checkpoint(lambda x: F.dropout(layer(x), 0.5), x, use_reentrant=False)
        return y * 1

    layer = nn.Linear(1, 64, bias=False)
    before, model = layer.weight.detach().clone(), Loss(layer, forward)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    loss = poptorch.trainingModel(model, optimizer=optimizer)(torch.ones(1, 1))
    torch.testing.assert_close(loss, ((before - layer.weight) * before).sum(), **CLOSE)


def test_a_region_without_autocast_keeps_float32():
    def forward(layer, x):
        with torch.autocast("cpu", enabled=False):
            return layer(x).relu_()

    model, x = Loss(nn.Linear(16, 16), forward), torch.randn(4, 16)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(poptorch.inferenceModel(model)(x), model(x))


@pytest.fixture
def scatter_max():
    """Stands in for torch_scatter's operator, for the first axis of a matrix."""

    def kernel(src, index, dim, out, dim_size):
        rows = [[i for i, x in enumerate(index.tolist()) if x == g] for g in range(dim_size)]
        none = torch.full(src.shape[1:], len(src))
        best = torch.stack([torch.tensor(r)[src[r].argmax(0)] if r else none for r in rows])
        return F.pad(src, (0, 0, 0, 1)).gather(0, best), best

    library = torch.library.Library("torch_scatter", "FRAGMENT")
    library.define(
        "scatter_max(Tensor src, Tensor index, int dim, Tensor? out, int? dim_size)"
        " -> (Tensor, Tensor)"
    )
    library.impl("scatter_max", kernel, "CompositeImplicitAutograd")
    yield torch.ops.torch_scatter.scatter_max
    library._destroy()


def test_torch_scatters_maximum(scatter_max):
    def forward(layer, x, index):
        values, positions = scatter_max(layer(x), index, 0, None, 4)
        return values.cos() * (positions + 1)

    x = torch.randn(3, 2).repeat(2, 1)  # With ties.
    batches = [{"x": x, "index": torch.tensor(i)} for i in ([0, 1, 3, 0, 0, 3], [2, 2, 2, 2, 1, 0])]
    assert_trains_like_eager(Loss(nn.Linear(2, 3), forward), batches)


def test_a_mask_can_be_subtracted():
    masked = poptorch.inferenceModel(lambda x, visible: x - 100.0 * (1 - visible))
    assert masked(torch.zeros(2), torch.tensor([True, False])).tolist() == [0, -100]
