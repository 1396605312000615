"""DataLoader's batches, against plain slices of the data."""

import collections
import itertools

import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset, TensorDataset, get_worker_info

import poptorch
from poptorch import DataLoaderMode, SharingStrategy

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
every_mode = pytest.mark.parametrize("mode", list(DataLoaderMode), ids=lambda mode: mode.name)
Pair = collections.namedtuple("Pair", "left right")


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return iter(torch.arange(self.length)[start::step])


def make(dataset, options=None, **kwargs):
    kwargs.setdefault("async_options", {"sharing_strategy": SharingStrategy.Fork})
    return poptorch.DataLoader(options or poptorch.Options(), dataset, **kwargs)


def lists(batches):
    return [batch.tolist() for batch in batches]


def slices(length, size, drop_last):
    return [
        part
        for part in lists(torch.arange(length).split(size))
        if len(part) == size or not drop_last
    ]


def instance(index, count, seed=None):
    options = poptorch.Options()
    options.Distributed.configureProcessId(index, count)
    return options if seed is None else options.randomSeed(seed)


@every_mode
@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize(("dataset", "workers"), [(range(53), 0), (range(53), 2), (Stream(53), 0)])
def test_batches_hold_one_call_of_data(mode, drop_last, dataset, workers):
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    options.Training.gradientAccumulation(3)
    loader = make(
        dataset, options, batch_size=2, mode=mode, drop_last=drop_last, num_workers=workers
    )
    expected = slices(53, 24, drop_last)
    assert loader.combinedBatchSize == 24
    assert len(loader) == len(expected)
    assert [lists(list(loader)) for _ in range(3)] == [expected] * 3


def test_replicas_that_share_their_input_count_once():
    options = poptorch.Options().replicationFactor(4)
    options.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
    assert lists(make(range(12), options, batch_size=3)) == slices(12, 6, True)


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("worker_size", [1, 3, 4])
def test_rebatching_keeps_the_leftovers_of_workers(drop_last, worker_size):
    loader = make(
        Stream(21),
        batch_size=4,
        num_workers=3,
        mode=DataLoaderMode.AsyncRebatched,
        rebatched_worker_size=worker_size,
        drop_last=drop_last,
    )
    batches = lists(loader)
    assert list(map(len, batches)) == [4] * 5 + [1] * (not drop_last)
    assert len(loader) == len(batches)
    assert len({value for batch in batches for value in batch}) == 21 - drop_last


@every_mode
@pytest.mark.parametrize("drop_last", [True, False])
def test_a_batch_sampler_gives_micro_batches(mode, drop_last):
    sampler = BatchSampler(range(22), 2, drop_last=False)
    options = poptorch.Options().deviceIterations(3)
    loader = make(range(22), options, batch_sampler=sampler, drop_last=drop_last, mode=mode)
    assert lists(loader) == slices(22, 6, drop_last)
    assert len(loader) == len(slices(22, 6, drop_last))


@every_mode
def test_structures_survive(mode):
    items = [{"x": torch.tensor([n]), "pair": Pair(n, -float(n))} for n in range(6)]
    batches = list(make(items, batch_size=3, mode=mode, rebatched_worker_size=2))
    for batch, expected in zip(batches, torch.utils.data.DataLoader(items, 3), strict=True):
        torch.testing.assert_close(batch, expected)
        assert type(batch["pair"]) is Pair


def test_text_is_passed_on_but_never_wrongly_joined():
    items = [(n, f"name {n}") for n in range(4)]
    loader = make(items, batch_size=2, mode=DataLoaderMode.Async)
    assert [list(names) for _, names in loader] == [["name 0", "name 1"], ["name 2", "name 3"]]
    joined = make(items, poptorch.Options().deviceIterations(2), batch_sampler=[[0, 1], [2, 3]])
    with pytest.raises(poptorch.Error, match="cannot be joined"):
        list(joined)


@every_mode
def test_ready_made_batches(mode):
    batches = [torch.arange(n + 1) for n in range(4)]
    loader = make(batches, batch_size=None, drop_last=False, mode=mode)
    assert loader.combinedBatchSize is None
    assert lists(loader) == lists(batches)


@every_mode
def test_a_seed_repeats_the_shuffle(mode):
    def two_epochs():
        loader = make(range(20), poptorch.Options().randomSeed(3), shuffle=True, mode=mode)
        return lists(loader), lists(loader)

    first, second = two_epochs()
    assert first != second
    assert sorted(first) == sorted(second) == slices(20, 1, True)
    assert two_epochs() == (first, second)


@pytest.mark.parametrize(
    ("drop_last", "shares"),
    [(True, [(0, 6), (6, 12), (12, 18)]), (False, [(0, 8), (8, 16), (16, 23)])],
)
def test_processes_take_contiguous_ranges(drop_last, shares):
    for index, (start, stop) in enumerate(shares):
        loader = make(range(23), instance(index, 3), batch_size=2, drop_last=drop_last)
        assert torch.cat(list(loader)).tolist() == list(loader.dataset) == list(range(start, stop))


@every_mode
@pytest.mark.parametrize("workers", [0, 1])
def test_processes_shuffle_together_and_make_up_for_leftovers(mode, workers):
    loaders = [
        make(
            range(23),
            instance(i, 2, seed=1),
            batch_size=4,
            shuffle=True,
            mode=mode,
            num_workers=workers,
        )
        for i in range(2)
    ]
    epochs = [torch.cat([b for loader in loaders for b in loader]).tolist() for _ in range(4)]
    for epoch, following in itertools.pairwise(epochs):
        assert len(set(epoch)) == len(epoch) == 16
        assert set(epoch) | set(following) == set(range(23))


def test_a_subclass_wraps_each_batch_once():
    class Doubling(poptorch.DataLoader):
        def __iter__(self):
            return (2 * batch[0] for batch in super().__iter__())

    dataset = TensorDataset(torch.arange(3))
    fork = {"sharing_strategy": SharingStrategy.Fork}
    loader = Doubling(poptorch.Options(), dataset, mode=DataLoaderMode.Async, async_options=fork)
    assert lists(loader) == [[0], [2], [4]]


def test_options_are_frozen():
    loader = make(range(4))
    with pytest.raises(AttributeError, match="frozen"):
        loader.options.deviceIterations(2)


@pytest.mark.parametrize(
    ("dataset", "processes", "kwargs", "error", "text"),
    [
        (range(9), 2, {"shuffle": True}, AssertionError, "randomSeed"),
        (range(9), 2, {"batch_size": None}, AssertionError, "batch_size=None"),
        (range(9), 2, {"batch_size": 5}, poptorch.Error, "do not make one step"),
        (Stream(9), 2, {}, AssertionError, "IterableDataset"),
        (range(9), 2, {"batch_sampler": [[0]]}, poptorch.Error, "mutually exclusive"),
        (range(9), 1, {"batch_sampler": [[0]], "shuffle": True}, poptorch.Error, "exclusive"),
        (range(9), 1, {"mode": "Async"}, AssertionError, "DataLoaderMode"),
        (
            range(9),
            1,
            {"mode": DataLoaderMode.AsyncRebatched, "rebatched_worker_size": 2},
            AssertionError,
            "rebatched_worker_size",
        ),
    ],
)
def test_bad_arguments(dataset, processes, kwargs, error, text):
    with pytest.raises(error, match=text):
        make(dataset, instance(0, processes), **kwargs)
