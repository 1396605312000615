"""Writes, loops, streams and remote buffers, against the same steps in NumPy."""

import numpy as np
import pytest

import popart
import popxl
from popart._internal import replay
from popxl import ops
from tests.test_popxl.support import assert_close, evaluate, normal, store

TRIPS = 5


@pytest.fixture(params=["unrolled", "rolled"])
def loops(request, monkeypatch):
    if request.param == "rolled":
        monkeypatch.setattr(replay, "_FEW_OPERATORS", 0)
        monkeypatch.setattr(replay, "_MOST_OPERATORS", 0)


def test_a_write_through_a_view_reaches_what_it_views():
    def build(x):
        before, view = x + 0, ops.slice_(ops.transpose_(x), 1, 3, axis=0)
        view += 10
        return before, x

    x = normal(2, 4)
    assert_close(evaluate(build, x), [x, x + np.float32([0, 10, 10, 0])])


def test_only_an_input_by_reference_changes_for_the_caller():
    def bump(shared: popxl.TensorByRef, own: popxl.Tensor):
        shared += 1
        own += 1

    def build(x, y):
        ops.call(popxl.gir().create_graph(bump, x, y), x, y)
        return x, y

    x = normal(3)
    assert_close(evaluate(build, x, x), [x + 1, x])


@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_a_training_loop_streams_its_batches_and_keeps_its_weights(loops, backend, monkeypatch):
    monkeypatch.setenv("TREMULA_BACKEND", backend)
    start, batches, ir, losses = normal(3, 2), normal(2, TRIPS, 4, 3, seed=1), popxl.Ir(), []
    ir.num_host_transfers = TRIPS

    def step(w: popxl.TensorByRef):
        x = ops.host_load(source)
        y = x @ w
        losses.append(store(ops.sumsquare(y)))
        with popxl.in_sequence():
            ops.scaled_add_(w, x.T @ y, b=-0.05)

    with ir.main_graph:
        source, w = popxl.h2d_stream((4, 3), popxl.float32), popxl.variable(start)
        ops.repeat(ir.create_graph(step, w), TRIPS, w)
    with popxl.Session(ir, "ipu_model") as session:
        found = np.concatenate([session.run({source: x})[losses[0]] for x in batches])
    weight, expected = start, []
    for x in batches.reshape(-1, 4, 3):
        expected.append(((x @ weight) ** 2).sum())
        weight = weight - 0.05 * x.T @ x @ weight
    assert_close([found, session.get_tensor_data(w)], [expected, weight])


OFFSETS = {  # Of the load and of the store, from the trip's number and a number from the host.
    "one entry": lambda i, n: (1, 1),
    "each entry once": lambda i, n: (i, i),
    "what the last trip wrote": lambda i, n: (i, i + 1),
    "known only at run time": lambda i, n: ((i + n) % TRIPS, n),
}


@pytest.mark.parametrize("name", OFFSETS)
def test_a_loop_goes_through_a_remote_buffer(loops, name):
    rows, entries = normal(TRIPS + 1, 2), range(TRIPS + 1)

    def build(x, n):
        buffer = popxl.remote_buffer((2,), popxl.float32, TRIPS + 1)

        def trip(total, i, n):
            source, target = OFFSETS[name](i, n)
            with popxl.in_sequence():
                total = total + ops.remote_load(buffer, source)
                ops.remote_store(buffer, target, total * 0.5)
            return total, i + 1

        for at in entries:
            ops.remote_store(buffer, at, x[at])
        starts = x[0], popxl.constant(0, popxl.int32), n
        total, _ = ops.repeat(popxl.gir().create_graph(trip, *starts), TRIPS, *starts)
        return total, *(ops.remote_load(buffer, at) for at in entries)

    total, expected = rows[0], rows.copy()
    for i in range(TRIPS):
        source, target = OFFSETS[name](i, 3)
        total = total + expected[source]
        expected[target] = total * 0.5
    assert_close(evaluate(build, rows, np.array(3, np.int32)), [total, *expected])


def test_only_the_branch_that_is_taken_moves_a_stream(loops):
    ir, data = popxl.Ir(), np.arange(1, TRIPS + 1, dtype=np.float32)
    ir.num_host_transfers, outputs = TRIPS, []

    def trip(total):
        more = ir.create_graph(lambda x: x + ops.host_load(source), total)
        less = ir.create_graph(lambda x: x - 2.5, total)
        below = ops.greater(popxl.constant(2.0), total)
        (total,) = ops.conditional(below, more, less, [total], [total])
        outputs.append(store(total))
        return total

    with ir.main_graph:
        source, start = popxl.h2d_stream((), popxl.float32), popxl.variable(0.0)
        ops.repeat(ir.create_graph(trip, start), TRIPS, start)
    with popxl.Session(ir, "ipu_model") as session:
        assert session.run({source: data})[outputs[0]].tolist() == [1, 3, 0.5, 3.5, 1]


def test_a_remote_variable_is_written_and_read_by_the_host():
    ir, start = popxl.Ir(), normal(3)
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((3,), popxl.float32, 2)
        w = popxl.remote_variable(start, buffer, 1)
        ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) * 2)
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
        assert_close([session.get_tensor_data(w)], [start * 2])
        session.write_variable_data(w, start + 1)
        session.run()
        session.run()
    assert_close([session.get_tensor_data(w)], [(start + 1) * 4])


def test_a_run_reads_variables_as_they_were_before_it_overwrites_them(loops):
    ir, x, y = popxl.Ir(), normal(2, 2), normal(2, 2, seed=1)
    with ir.main_graph, popxl.in_sequence():
        first, second = popxl.variable(x), popxl.variable(y)
        old = first.T
        ops.var_updates.copy_var_update_(first, second)
        ops.var_updates.copy_var_update_(second, old)
        (total,) = ops.repeat(ir.create_graph(ops.add, old, first), TRIPS, old, first)
        outputs = store(old), store(total)
    with popxl.Session(ir, "ipu_model") as session:
        for _ in range(3):
            assert_close(map(session.run().get, outputs), [x.T, x.T + TRIPS * y])
            x, y = y, x.T
    assert_close(session.get_tensors_data([first, second]).values(), [x, y])


def test_stochastic_rounding_keeps_updates_that_are_too_small_for_float16():
    ir = popxl.Ir()
    ir._pb_ir.getSessionOptions().enableStochasticRounding = True
    with ir.main_graph:
        w = popxl.variable(np.ones(4000, np.float16))
        w += 2**-13
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
    assert session.get_tensor_data(w).mean(dtype=float) - 1 == pytest.approx(2**-13, rel=0.2)


def mismatched_shapes(x):
    return x @ x


def missing_input(x):
    return ops.call(popxl.gir().create_graph(ops.add, x, x), x)


def unordered_write(x):
    with popxl.in_sequence(False):
        return x * 2, ops.relu_(x)


@pytest.mark.parametrize("build", [mismatched_shapes, missing_input, unordered_write])
def test_a_wrong_graph_is_refused_at_the_users_line(build):
    with pytest.raises((ValueError, popart.popart_exception)) as error:
        evaluate(build, normal(2, 3))
    line = max(number for *_, number in build.__code__.co_lines() if number)
    assert build.__name__ in [entry.name for entry in error.traceback] or (
        f'test_graphs.py", line {line}' in str(error.value)
    )


def test_an_index_out_of_range_is_an_error_unless_zeros_are_asked_for():
    x, indices = normal(3, 2), np.int32([1, 3])
    with pytest.raises(popart.poplar_application_runtime_error):
        evaluate(ops.gather, x, indices)
    found = evaluate(lambda *xs: ops.gather(*xs, zero_OOR=True), x, indices)
    assert_close(found, [[x[1], [0, 0]]])


def test_autodiff_refuses_a_loop():
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable(normal(2))
        graph = ir.create_graph(lambda x: ops.repeat(ir.create_graph(ops.tanh, x), 2, x), x)
        with pytest.raises(popart.popart_exception, match=r"(?i)loop|repeat"):
            popxl.transforms.autodiff(graph)
