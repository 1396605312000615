import random
import resource

import pytest
import torch
from torch import nn

import poptorch
from tests.test_engine.models import Classifier
from tremula.kernels.arena import LIBRARY, Arena


@pytest.fixture(autouse=True)
def built():
    LIBRARY.load()


def test_tensors_never_overlap_and_outlive_the_arena():
    draw, alive = random.Random(0), {}
    with Arena():
        for number in range(600):
            alive[number] = torch.full([draw.choice([100, 9000, 40_001, 300_000])], float(number))
            if draw.random() < 0.8:
                del alive[draw.choice(list(alive))]
    assert len(alive) > 50
    assert all(x.eq(number).all() and x.data_ptr() % 64 == 0 for number, x in alive.items())


def test_free_neighbours_join():
    with Arena():
        parts = [torch.empty(50_000_000) for _ in range(3)]
        addresses = [part.data_ptr() for part in parts]
        del parts
        assert torch.empty(150_000_000).data_ptr() <= min(addresses)


def test_later_steps_touch_no_new_pages():
    model = Classifier(nn.Linear(6, 4096), nn.Tanh(), nn.Linear(4096, 4))
    trainer, batch = poptorch.trainingModel(model), model.data(4096)  # 16,384 pages a tensor.
    for _ in range(2):
        trainer(*batch)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    trainer(*batch)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 2000
