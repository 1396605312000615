"""Groups of replicas over four processes. Each check holds its own comparison."""

import gc
import os
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[3]))
import popdist
from tests.test_engine import tensor_parallel
from tests.test_engine.tensor_parallel import HIDDEN, WIDTH, Case, assert_close
from tremula.runtime import meeting

index = popdist.getInstanceIndex()
ONE_VALUE = 4 * WIDTH * HIDDEN


def each_holds_a_quarter():
    _, trainer, _, step = tensor_parallel.start(
        Case(4, 1, talking=(4, 1), accumulation=2), 4, index
    )
    step()
    held = trainer._executable.state.tensors
    split = [x.untyped_storage().nbytes() for key, x in held.items() if "bias" not in str(key)]
    assert split == [ONE_VALUE] * 8  # Two weights, each with two moments and an accumulator.


def collectives_stay_within_groups():
    sizes, original = set(), dist.all_reduce

    def noting(x, *args, group=None):
        if x.numel() >= WIDTH * HIDDEN:
            sizes.add(tuple(dist.get_process_group_ranks(group)))
        original(x, *args, group=group) if group else original(x, *args)

    dist.all_reduce = noting
    tensor_parallel.check(Case(4, 2, orthogonal=True, talking=(2, 1)), 4, index)
    dist.all_reduce = original
    assert sizes == {(index % 2, index % 2 + 2)}


def random_groups():
    for seed, replicas in enumerate((4, 8, 12, 8)):
        tensor_parallel.check(Case.draw(seed, replicas), 4, index)


def several_devices_in_each_process():
    """Of eight stand-ins, each process gets two."""
    for case in (Case.draw(4, 16), Case(24, 3, talking=(2, 3), sharded=("Weight",))):
        assert len(set(tensor_parallel.check(case, 4, index).devices)) == 2


def one_process_has_fewer_devices():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(tensor_parallel.check(Case.draw(5, 8), 4, index).devices) == 1
    assert any("stay idle" in str(each.message) for each in caught) == (index != 3)


def one_process_reads_alone():
    """The others answer in their next call, in popdist, and after they have dropped the model."""
    model, trainer, plain, step = tensor_parallel.start(Case(4, 2, sharded=("Weight",)), 4, index)

    def read(reader):
        if index == reader:
            assert_close(model.state_dict(), plain.state_dict())

    step()
    read(0)
    step()
    read(1)
    popdist.collectives.allReduceSum(1)
    popdist.execute_on_instances({2}, read, 2)
    step()
    tensor = weakref.ref(
        next(x for k, x in trainer._executable.state.tensors.items() if k.name == "up")
    )
    if index != 3:
        model = trainer = step = None
        gc.collect()
    popdist.synchronize()
    read(3)
    model = trainer = step = None
    gc.collect()
    popdist.synchronize()
    assert tensor() is None and not meeting._gathers


def sharding_domain():
    import numpy as np

    import popart
    import popdist.popart
    from tests.test_popart import support

    def trained(domain, weights_too=None):
        options = popart.SessionOptions()
        popdist.popart.configureSessionOptions(options)
        for name, at in (("optimizerState", domain), ("weight", weights_too)):
            if at is not None:
                location = popart.TensorLocation(
                    popart.TensorStorage.OnChip, popart.ReplicatedTensorSharding.On, at
                )
                settings = popart.TensorLocationSettings(location, 0, 2)
                setattr(options, f"{name}TensorLocationSettings", settings)
        optimizer = popart.SGD({"defaultMomentum": (0.5, False)})
        session = support.training(support.network(), optimizer, options, batches=2)
        support.step(session, support.data(2, 4)[:, index].copy())
        sizes = [place.nbytes // 4 for place in session.summary().optimizer_state.values()]
        return sizes, support.read(session)

    kinds = popart.CommGroupType
    whole, expected = trained(None)
    for kind, size in ((kinds.Orthogonal, 2), (kinds.Consecutive, 1)):
        sizes, weights = trained(popart.CommGroup(kind, size))
        assert sizes == [-(-length // size) for length in whole]
        for name, x in expected.items():
            np.testing.assert_allclose(weights[name], x, atol=1e-6)
    with pytest.raises(popart.popart_exception, match="same sharding domain"):
        trained(popart.CommGroup(kinds.Orthogonal, 2), popart.CommGroup())


def with_devices(names):
    popdist.finalizeBackend()
    os.environ["TREMULA_DEVICE"] = names
    popdist.init()


popdist.init()
each_holds_a_quarter()
collectives_stay_within_groups()
random_groups()
sharding_domain()
one_process_reads_alone()
with_devices("cpu:0,1,2,3,4,5,6,7")
several_devices_in_each_process()
with_devices("cpu" if index == 3 else "cpu:0,1,2,3,4,5,6,7")
one_process_has_fewer_devices()
# The others reach their end first, and stay to answer.
torch.manual_seed(0)
model, trainer, plain, step = tensor_parallel.start(Case(4, 1), 4, index)
step()
if index == 0:
    assert_close(model.state_dict(), plain.state_dict())
    print("all checks passed")
