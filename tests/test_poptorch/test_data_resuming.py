"""A DataLoader carries on from its ``state_dict()`` as if it had never stopped."""

import io
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch

import poptorch

EPOCHS, BATCHES = 3, 4
FORK = {"sharing_strategy": "Fork"}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Augmented(torch.utils.data.Dataset):
    def __init__(self, noise=1):
        self.noise = noise

    def __len__(self):
        return 2 * BATCHES + 1

    def __getitem__(self, index):
        return index + self.noise * (torch.rand(()) + random.random() + np.random.rand())


def loader(options=None, data=None, **settings):
    return poptorch.DataLoader(
        options or poptorch.Options(),
        Augmented() if data is None else data,
        2,
        shuffle=True,
        **settings,
    )


def one_of_two():
    options = poptorch.Options().randomSeed(3)
    options.Distributed.configureProcessId(1, 2)
    return loader(options, torch.arange(4 * BATCHES + 3))


LOADERS = {
    "plain": loader,
    "generator": lambda: loader(generator=torch.Generator().manual_seed(random.randrange(99))),
    "workers": lambda: loader(num_workers=2, persistent_workers=False),
    "persistent workers": lambda: loader(data=Augmented(0), num_workers=1),
    "distributed": one_of_two,
    "async": lambda: loader(mode=poptorch.DataLoaderMode.Async, async_options=FORK),
}


@pytest.mark.parametrize("name", LOADERS)
def test_resuming(name):
    def run(loader, first_epoch, saved):
        seen = []
        for epoch in range(first_epoch, EPOCHS):
            for batch in loader:
                seen.append(batch.tolist())
                torch.rand(1)  # The training loop may draw too.
                saved.append((epoch, len(seen), loader.state_dict()))
            saved.append((epoch + 1, len(seen), loader.state_dict()))
        loader.terminate()
        return seen

    first = LOADERS[name]()
    saved = [(0, 0, first.state_dict())]
    expected = run(first, 0, saved)
    assert len(expected) == EPOCHS * BATCHES
    for epoch, done, state in (saved[i] for i in (0, 2, BATCHES, BATCHES + 1, BATCHES + 3)):
        torch.save(state, file := io.BytesIO())
        resumed, again = LOADERS[name](), []
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert run(resumed, epoch, again) == expected[done:]
        assert again[0][2]["taken"] == (state["taken"] + 1) % (BATCHES + 1)


def test_training_with_dropout_resumes_bit_for_bit():
    class Model(torch.nn.Linear):
        def forward(self, x):
            y = torch.nn.functional.dropout(super().forward(x.float()))
            return poptorch.identity_loss(y.sin(), "sum")

    def start():
        model = Model(2, 8)
        optimizer = torch.optim.Adam(model.parameters())
        trainer = poptorch.trainingModel(model, optimizer=optimizer)
        trainer.compile(torch.zeros(2, dtype=torch.float32))
        return trainer, optimizer, loader()

    first, second = start(), start()
    batches = iter(first[2])
    for x in itertools.islice(batches, 2):
        first[0](x)
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    rng_state = first[0].rng_state
    expected = [first[0](x) for x in itertools.chain(batches, first[2])]
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    second[0].rng_state = rng_state
    assert [second[0](x) for _ in range(2) for x in second[2]] == expected


def test_another_loaders_state_is_refused():
    with pytest.raises(poptorch.Error, match="'elements': 9"):
        loader(data=range(20)).load_state_dict(loader().state_dict())


@pytest.mark.parametrize(("chosen", "used"), [(None, "fork"), ("spawn", None)])
def test_workers_fork_whatever_pythons_default(monkeypatch, chosen, used):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["forkserver", "fork"])
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: chosen)
    context = loader(num_workers=1).multiprocessing_context
    assert (context and context.get_start_method()) == used
