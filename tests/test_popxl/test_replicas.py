"""Groups of replicas, their variables and their collectives, against NumPy."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.ops import collectives
from tests.test_popxl.support import assert_close, evaluate, load, normal

GROUPS = {(1, 4): [[0, 1, 2, 3]], (1, 2): [[0, 1], [2, 3]], (2, 2): [[0, 2], [1, 3]]}


@pytest.mark.parametrize(("stride", "size"), GROUPS)
def test_collectives_stay_inside_their_group(stride, size):
    def build(x):
        group = popxl.gir().replica_grouping(stride, size)
        return (
            collectives.replicated_all_reduce(x, "mean", group),
            collectives.replicated_all_gather(x, group=group),
            collectives.replicated_reduce_scatter(x, group=group),
            collectives.replicated_slice(x, group=group),
        )

    x, expected = normal(4, 8), {}
    for members in GROUPS[stride, size]:
        for rank, replica in enumerate(members):
            shards = (np.split(whole, size)[rank] for whole in (x[members].sum(0), x[replica]))
            expected[replica] = x[members].mean(0), x[members].ravel(), *shards
    found = evaluate(build, x, replicas=4)
    for replica, wanted in expected.items():
        assert_close([each[replica] for each in found], wanted)


def test_each_group_trains_its_own_variable():
    ir, start, x = popxl.Ir(4), normal(2, 3), normal(4, 3, seed=1)
    with ir.main_graph:
        group = ir.replica_grouping(2, 2)
        w, (stream, gradient) = popxl.variable(start, replica_grouping=group), load(x[0])
        w += collectives.replicated_all_reduce(gradient, group=group)
    with popxl.Session(ir, "ipu_model") as session:
        session.run({stream: x})
    assert_close([session.get_tensor_data(w)], [start + x[:2] + x[2:]])


def test_a_sharded_variable_is_whole_on_the_host():
    ir, start, x = popxl.Ir(2), normal(2, 3), normal(2, 2, 3, seed=1)
    with ir.main_graph, popxl.in_sequence():
        w, shard = popxl.replica_sharded_variable(start)
        stream, gradient = load(x[0])
        part = collectives.replicated_reduce_scatter(
            gradient, configure_output_for_replicated_tensor_sharding=True
        )
        ops.var_updates.accumulate_(shard, part)
    assert shard.shape == (3,)
    with popxl.Session(ir, "ipu_model") as session:
        session.run({stream: x})
        session.run({stream: x})
    assert_close([session.get_tensor_data(w)], [start + 2 * x.sum(0)])
