"""Stages, stashes and placement really exist. Equal results alone would not show it."""

from collections import Counter

import pytest
import torch

import poptorch
from tests.test_engine.models import Staged
from tests.test_engine.oracle import Run
from tests.test_engine.steps import built
from tremula.plan import Tuning
from tremula.transforms.pipelining import pipelined, sequential, unrolled


def stash_bytes(step):
    specs = {key: spec for r in step.routines for key, spec in r.arguments.items()}
    return sum(spec.nbytes for key, spec in specs.items() if key.kind == "stash")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("stages", "chunks"), [(1, 1), (2, 3), (4, 7), (4, 70), (3, 2)])
def test_pipeline_schedule(stages, chunks, training):
    ticks = list(unrolled(pipelined(stages, chunks, training)))
    when = {action: time for time, tick in enumerate(ticks) for action in tick}
    expected = [a for tick in unrolled(sequential(stages, chunks, training)) for a in tick]
    assert sorted(a for tick in ticks for a in tick) == sorted(expected)
    for chunk in range(chunks):
        path = [action for action in expected if action.chunk == chunk]
        for first, then in zip(path, path[1:], strict=False):  # noqa: RUF007
            assert when[then] - when[first] == (first.stage != then.stage)
    if chunks >= 2 * stages - 1:
        assert max(len({action.stage for action in tick}) for tick in ticks) == stages
    held = Counter()
    for action in (action for tick in ticks for action in tick if training):
        held[action.stage] += -1 if action.backward else 1
        assert held[action.stage] <= 2 * (stages - action.stage) - 1


def test_stages_on_one_device_merge_unless_told_not_to():
    run = Run(accumulation=8)
    assert run.check(Staged(4), run.options()).stages == 1
    options = run.options()
    options.Tremula.mergeStages(False)
    summary = run.check(Staged(4), options)
    assert (summary.stages, summary.overlapped) == (4, True)
    assert {stage for name, stage in summary.accumulators if name == "shared"} == {0, 3}


def test_recomputation_stashes_nothing_but_the_stages_inputs():
    assert stash_bytes(built(Staged(4), tuning=Tuning(merge_stages=False))) > 0
    assert stash_bytes(built(Staged(4), recompute=True)) == 0
    assert [s.recompute for s in built(Staged(1, checkpoints=True)).layout.segments] == [
        *[True] * 4,
        False,
    ]
    assert len(built(Staged(1), recompute=True).layout.segments) > 1


def test_serialised_product_has_its_slices():
    def products(mode):
        nodes = built(Staged(1, serial=mode)).routines[0].graph.nodes
        return sum(node.target is torch.ops.aten.mm.default for node in nodes)

    # One more in the forward pass, and two more in the backward pass.
    assert products(poptorch.MatMulSerializationMode.OutputChannels) == products(None) + 3
