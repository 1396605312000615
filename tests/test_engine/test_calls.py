"""Repeated layers are traced once and share their routines, and still train as the plain loop."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from tests.test_engine.models import Classifier, OwnGradients, Tracking
from tests.test_engine.oracle import OPTIMIZERS, Run
from tests.test_engine.plans import STANDARD_RECOMPUTATION, draw_case
from tremula import collectives
from tremula.kernels.embeddings import spread_rows
from tremula.transforms import driver, lower, outline, split
from tremula.transforms.repeats import Worth


def set_worth(monkeypatch, worth):
    monkeypatch.setattr(outline, "WORTH", worth)
    monkeypatch.setattr(split, "WORTH", worth)
    monkeypatch.setattr(split, "MOST_TINY_OPERATORS", 0)


@pytest.fixture
def small_repeats(monkeypatch):
    set_worth(monkeypatch, Worth(2, 2))


@pytest.fixture
def steps(monkeypatch):
    """The Steps that are built."""
    built, schedule = [], driver.schedule
    monkeypatch.setattr(driver, "schedule", lambda *a: built.append(schedule(*a)) or built[-1])
    return built


def most_places(step):
    """In which one routine runs, for one chunk."""
    actions = [action for stage in step.stages for part in stage for action in part]
    routines = [run.routine for run in (*actions, *step.updates)]
    return max(map(routines.count, routines))


class Layer(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8, bias=False), nn.Linear(8, 6)
        self.middle = middle or nn.Identity()

    def forward(self, x, context):
        return x + self.down(self.middle(self.up(x)).tanh())


class Scaled(Layer):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x, context):
        return super().forward(x * self.scale + self.scale, context) / (1 + self.scale)


class Conditioned(Layer):
    """Every layer adds to the gradient of the context."""

    def forward(self, x, context):
        return super().forward(x, context) * context.sigmoid()


class Measured(Layer):
    """It keeps a value that only an output needs, and whose derivative is infinite."""

    def forward(self, x, context):
        self.measure = (x * 0).sqrt().sum()
        return super().forward(x, context)


class Spectral(Layer):
    """Conjugate views, which share their operand's memory, pass from layer to layer."""

    def forward(self, x, context):
        z = x if x.is_complex() else torch.complex(x, context)
        return (z + 1j * super().forward(z.real, context)).div(2).conj()


class Real(nn.Module):
    def forward(self, x, context):
        return x.real + x.imag


class Deep(nn.Module):
    def __init__(self, layers, checkpoints=False):
        super().__init__()
        self.first, self.context, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 4)
        self.layers, self.checkpoints = nn.ModuleList(layers), checkpoints

    def data(self, count):
        return torch.randn(count, 6), torch.randint(4, (count,))

    def forward(self, x, labels):
        context, x, total = self.context(x), self.first(x).tanh(), x.sum()
        for layer in self.layers:
            x = layer(x, context)
            total = total + vars(layer).pop("measure") if isinstance(layer, Measured) else total
            x = poptorch.recomputationCheckpoint(x) if self.checkpoints else x
        return total, F.cross_entropy(self.last(x) + context[:, :4], labels)


def partly_frozen(index):
    layer = Layer()
    layer.up.requires_grad_(False)
    return layer.requires_grad_(False) if index < 3 else layer


def tied():
    layers = [Layer() for _ in range(6)]
    for layer in layers:
        layer.up = layers[0].up
    return layers


LAYERS = {
    "plain": lambda: [Layer() for _ in range(6)],
    "batch norm": lambda: [Layer(nn.BatchNorm1d(8)) for _ in range(6)],
    "buffers": lambda: [Layer(Tracking(feedback=True)) for _ in range(6)],
    "own gradients": lambda: [Layer(OwnGradients()) for _ in range(6)],
    "numbers": lambda: [Scaled(0.1 * index) for index in range(6)],
    "context": lambda: [Conditioned() for _ in range(6)],
    "measures": lambda: [Measured() for _ in range(6)],
    "alternating": lambda: [Layer(nn.LayerNorm(8) if i % 2 else None) for i in range(8)],
    "frozen": lambda: [partly_frozen(index) for index in range(8)],
    "tied": tied,
    "one layer": lambda: [Layer()] * 6,
}


@pytest.mark.usefixtures("small_repeats")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", LAYERS)
def test_alike_layers(kind, seed, steps):
    draw = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    model = Deep(LAYERS[kind](), checkpoints=seed == 2)
    optimizer = OPTIMIZERS[draw.choice(sorted(OPTIMIZERS))]
    run = Run(optimizer, 1, draw.choice([1, 2, 4]), draw.choice([1, 1, 2]), micro_batch=4)
    run.check(model, run.options(fusion=draw.choice([None, 1, 2])), tolerance=1e-4)
    assert most_places(steps[0]) >= 2


@pytest.mark.usefixtures("small_repeats")
@pytest.mark.parametrize("seed", range(100, 112))
def test_random_plan(seed):
    model, run, options = draw_case(seed)
    run.check(model, options, tolerance=1e-4)


@pytest.mark.usefixtures("small_repeats")
def test_shared_routines_compiled(steps):
    run, model = Run(OPTIMIZERS["sgd"], 2, 1), Deep(LAYERS["numbers"]())
    assert run.check(model, run.options("inductor"), tolerance=1e-4).backend == "inductor"
    assert most_places(steps[0]) >= 4


@pytest.mark.parametrize("recompute", [False, True])
def test_each_layer_keeps_its_own_random_numbers_and_rate(monkeypatch, steps, recompute):
    model = Deep([Layer(nn.Dropout(0.1 + 0.05 * index)) for index in range(12)])
    batch, trained = model.data(24), []
    for worth in (Worth(2, 2), Worth(0, math.inf)):
        set_worth(monkeypatch, worth)
        own, run = copy.deepcopy(model), Run()
        options = run.options().randomSeed(5)
        options._Popart.set("autoRecomputation", STANDARD_RECOMPUTATION * recompute)
        poptorch.trainingModel(own, options, run.optimizer.build(own))(*batch)
        trained.append(dict(own.state_dict()))
    torch.testing.assert_close(*trained)
    assert most_places(steps[0]) > most_places(steps[1])


@pytest.mark.usefixtures("small_repeats")
def test_each_layer_has_its_own_work_on_unchanging_weights(steps):
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(5)]
    model, x = nn.Sequential(*sum(blocks, ())).eval(), torch.randn(2, 8, 8, 8)
    wrapper = poptorch.inferenceModel(model)
    for _ in range(2):
        torch.testing.assert_close(wrapper(x), model(x), atol=1e-5, rtol=1e-4)
        for _, norm, _ in blocks:
            norm.running_mean.normal_(std=0.1)
        wrapper.copyWeightsToDevice()
    assert len(steps[0].preludes) == 5
    assert most_places(steps[0]) >= 3


class Swapping(Deep):
    def __init__(self):
        super().__init__(LAYERS["plain"]())
        self.register_buffer("left", torch.ones(6))
        self.register_buffer("right", torch.zeros(6))

    def forward(self, x, labels):
        result, left = super().forward(x + self.left, labels), self.left.clone()
        self.left.copy_(self.right)
        self.right.copy_(left)
        return result


@pytest.mark.usefixtures("small_repeats")
def test_buffers_that_swap():
    run = Run(accumulation=1, iterations=3)
    run.check(Swapping(), run.options())


@pytest.mark.usefixtures("small_repeats")
def test_conjugate_views_between_layers():
    run = Run(iterations=1)
    run.check(Deep([*(Spectral() for _ in range(7)), Real()]), run.options(), tolerance=1e-4)


def test_conjugate_views_across_a_checkpoint():
    class Cut(Layer):
        def forward(self, x, context):
            z = torch.complex(super().forward(x, context), context).conj()
            negative = z.imag
            z = poptorch.recomputationCheckpoint(z)
            return z.imag * z.real + negative.sin() + (z * z).imag

    for fusion in (1, 2):
        run = Run(iterations=1, accumulation=2)
        assert run.check(Deep([Cut()]), run.options(fusion=fusion)).recomputed_segments == 1


def transformer(layers):
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
    stack = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return Classifier(nn.Linear(6, 32), stack, nn.Flatten(), nn.Linear(512, 4), shape=(16, 6))


@pytest.mark.parametrize(("optimizer", "accumulation"), [("adam", 1), ("adamw-clipped", 2)])
def test_a_deeper_model_has_no_more_to_trace_or_to_compile(
    monkeypatch, steps, optimizer, accumulation
):
    traces, trace = [], lower.trace_passes
    monkeypatch.setattr(split, "MOST_TINY_OPERATORS", 0)
    monkeypatch.setattr(lower, "trace_passes", lambda *a: traces.append(1) or trace(*a))
    run, counts = Run(OPTIMIZERS[optimizer], 1, accumulation, calls=1), []
    for layers in (8, 12):
        torch.manual_seed(0)
        traces.clear()
        run.check(transformer(layers), run.options(fusion=1), tolerance=1e-4)
        counts.append((len(traces), [len(routine.graph.nodes) for routine in steps[-1].routines]))
    assert counts[0] == counts[1]


def test_a_small_model_is_one_routine(steps):
    run = Run(accumulation=1)
    run.check(Deep([Layer() for _ in range(12)]), run.options())
    assert len(steps[0].routines) == 1


class Embedded(Deep):
    def __init__(self):
        super().__init__(LAYERS["plain"]())
        self.table = nn.Embedding(200_000, 6)

    def data(self, count):
        return torch.randint(200_000, (count,)), torch.randint(4, (count,))

    def forward(self, tokens, labels):
        return super().forward(self.table(tokens), labels)


@pytest.mark.usefixtures("small_repeats")
def test_a_tables_gradient_stays_sparse_while_it_waits_for_the_norm(steps):
    run = Run(OPTIMIZERS["adamw-clipped"], 1, 1)
    run.check(Embedded(), run.options())
    assert most_places(steps[0]) >= 5
    assert not any(routine.graph.uses([spread_rows]) for routine in steps[0].routines)


def test_layers_in_half_precision_share_an_update_but_not_their_rounding(monkeypatch, steps):
    model = Deep(LAYERS["plain"]()).half()
    (x, labels), trained = model.data(3), []
    for worth in (Worth(2, 2), Worth(0, math.inf)):
        set_worth(monkeypatch, worth)
        own, run = copy.deepcopy(model), Run(OPTIMIZERS["sgd"], 1, 1)
        options = run.options().randomSeed(5)
        options.Precision.enableStochasticRounding(True)
        poptorch.trainingModel(own, options, run.optimizer.build(own))(x.half(), labels)
        trained.append(dict(own.state_dict()))
    torch.testing.assert_close(*trained, atol=0, rtol=0)
    assert max(count for routine, count in steps[0].runs.items() if routine.writes) >= 5


def test_a_long_python_loop_over_one_cell(steps):
    run, model = Run(OPTIMIZERS["adam"], 1, 1), Deep([Layer(nn.LayerNorm(8))] * 100)
    model.layers[0].down.weight.data *= 0.1
    run.check(model, run.options(), tolerance=1e-4)
    assert sum(len(routine.graph.nodes) for routine in steps[0].routines) < 600


@pytest.mark.usefixtures("small_repeats")
@pytest.mark.parametrize("sharded", [False, True])
def test_replicas_on_several_devices(monkeypatch, steps, sharded):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu:0,1")
    run = Run(OPTIMIZERS["adamw-clipped"], 1, 2, 2)
    options = run.options(fusion=1)
    location = poptorch.TensorLocationSettings().useReplicatedTensorSharding(sharded)
    options.TensorLocations.setOptimizerLocation(location.minElementsForReplicatedTensorSharding(1))
    run.check(Deep(LAYERS["context"]()), options, tolerance=1e-4)
    assert len(steps) == 2
    assert most_places(steps[0]) >= 5


class Talking(Layer):
    def forward(self, x, context):
        return x + collectives.all_reduce(super().forward(x, context), 2, 1).tanh()


def test_collectives_inside_shared_layers(monkeypatch, steps):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu:0,1")
    model, run = Deep([Talking() for _ in range(6)]), Run(OPTIMIZERS["sgd"], 1, 1, 2)
    batch, trained = model.data(run.samples), []
    for worth in (Worth(2, 2), Worth(0, math.inf)):
        set_worth(monkeypatch, worth)
        own = copy.deepcopy(model)
        trainer = poptorch.trainingModel(own, run.options(), run.optimizer.build(own))
        trainer(*batch)
        trained.append(dict(own.state_dict()))
        trainer.destroy()
    torch.testing.assert_close(*trained)
    assert most_places(steps[0]) >= 5


def test_constants_that_are_conjugate_views():
    z = torch.randn(3, 6, dtype=torch.cfloat).conj()
    negative = z.imag

    class Model(Classifier):
        def forward(self, x, labels):
            x = x * z.imag + z.real + (x * z).imag + z.conj().imag * z[0].imag + negative
            return super().forward(x + z.resolve_conj().imag + z.mH.imag.T * 2, labels)

    Run().check(Model(nn.Linear(6, 4)), Run().options())
