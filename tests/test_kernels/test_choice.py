"""Which rows run, and life without them."""

import math
import warnings

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine.models import Classifier, mlp
from tests.test_kernels.support import check_training
from tremula._torch.tracing import Tracer
from tremula.cache import Cache
from tremula.graph import Key, Spec
from tremula.kernels import choice, library
from tremula.kernels.rows import Match, Row, Stage
from tremula.kernels.sources import Build, BuildError


def network():
    return Classifier(
        *(nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.SiLU()),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4)),
        shape=(3, 32, 32),
    )


@pytest.fixture
def real_costs(monkeypatch):
    monkeypatch.undo()


def test_costs_take_large_work_and_leave_small(real_costs):
    assert check_training(mlp(), mlp().data(8), []).kernels == {}
    rows = check_training(network(), network().data(16), ["Winograd convolution"]).kernels
    assert rows["Winograd convolution"] == 2  # The second layer's two passes, not the first's.


def test_without_kernels_the_arithmetic_is_pytorchs():
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GELU(), nn.Linear(32, 200))
    model = model.to(memory_format=torch.channels_last)
    x = torch.randn(4, 64, 32, 32).contiguous(memory_format=torch.channels_last)
    for use in (True, False):
        options = poptorch.Options()
        options.Tremula.kernels(use)
        wrapper = poptorch.inferenceModel(model, options)
        with torch.no_grad():
            assert torch.equal(wrapper(x), model(x)) == (not use)
        assert bool(wrapper.summary().kernels) == use
        wrapper.destroy()


def test_the_variable_must_be_on_or_off(monkeypatch):
    monkeypatch.setenv("TREMULA_KERNELS", "2")
    with pytest.raises(poptorch.Error, match=r"on \(1\) or off \(0\)"):
        poptorch.inferenceModel(nn.ReLU())(torch.ones(1))


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", "No C++ compiler"), ("false", "cannot build")]
)
def test_without_a_compiler_pytorchs_operators_run(monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr("tremula.toolchain._warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        summary = check_training(network(), network().data(4), [])
    assert "Winograd convolution" not in summary.kernels
    assert sum(message in str(warning.message) for warning in caught) == 1


def test_matches_that_need_each_other_are_not_both_taken(monkeypatch):
    tracer = Tracer()
    with tracer.active(gradients=False):
        x = tracer.input(Key("input", 0), Spec((3,), torch.float32))
        a = x.sin()
        b = x.cos()
        graph = tracer.finish({Key("output", 0): b.exp(), Key("output", 1): a.tanh()})

    def find(site):
        (x,), (sin, cos, exp, tanh) = site.graph.inputs.values(), site.graph.nodes
        yield Match([x, cos], [sin, exp], lambda x, b: (x.sin(), b.exp()), math.inf)
        yield Match([x, sin], [cos, tanh], lambda x, a: (x.cos(), a.tanh()), math.inf)

    monkeypatch.setattr(choice, "ROWS", [Row("pair", Stage.ROUTINE, find, 0.0)])
    chooser, x = choice.Chooser(torch.device("cpu")), torch.randn(3)
    results = chooser.rewrite(graph, Stage.ROUTINE).run(lambda key: x)
    assert chooser.chosen == {"pair": 1}
    torch.testing.assert_close([*results.values()], [x.cos().exp(), x.sin().tanh()])


def test_a_row_that_fails_is_passed_over_with_a_warning(monkeypatch):
    monkeypatch.setattr(choice, "ROWS", [Row("broken", Stage.FORWARD, lambda site: 1 / 0, 0.0)])
    with pytest.warns(UserWarning, match="row 'broken' failed.*ZeroDivisionError"):
        check_training(mlp(), mlp().data(4), [])


@pytest.mark.parametrize("before", [nn.Identity(), nn.LayerNorm(5)])
def test_a_pattern_may_run_into_an_input_or_one_of_several_results(before):
    model, x = nn.Sequential(before, nn.Softmax(-1)), torch.randn(2, 3, 5)
    torch.testing.assert_close(poptorch.inferenceModel(model)(x), model(x))


def test_an_installed_kernel_needs_no_compiler_until_cxx_changes(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "BUILT", tmp_path)
    build, cache = Build("zero_rows.cpp", library.instructions()), Cache(tmp_path / "cache")
    build.run(tmp_path / build.file_name())
    monkeypatch.setenv("PATH", "")
    library.Library("zero_rows.cpp").load(cache)
    monkeypatch.setenv("CXX", "g++ -DOTHER")
    with pytest.raises(BuildError, match=r"No C\+\+ compiler"):
        library.Library("zero_rows.cpp").load(cache)


def test_an_installed_kernel_that_does_not_load_is_built_again(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "BUILT", tmp_path)
    (tmp_path / Build("zero_rows.cpp", library.instructions()).file_name()).write_text("damaged")
    library.Library("zero_rows.cpp").load(cache := Cache(tmp_path / "cache"))
    assert cache.usage().entries == 1
