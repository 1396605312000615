import threading

import pytest
import torch

import poptorch
from poptorch import ConnectionType
from tremula.runtime import pool

X = torch.ones(12)


@pytest.fixture(autouse=True)
def pool_of_four(monkeypatch, tmp_path):
    monkeypatch.setenv("TREMULA_POOL_DIR", str(tmp_path))
    monkeypatch.setenv("TREMULA_IPUS", "4")


def negate(options):
    return poptorch.inferenceModel(torch.neg, options)


def test_attachment_is_exclusive():
    options = poptorch.Options().useIpuId(2)
    first, second = negate(options), negate(options)
    first(X)
    assert list(pool.holders()) == [2]
    with pytest.raises(poptorch.Error, match="Failed to acquire"):
        second(X)
    with pytest.raises(poptorch.Error, match="already attached"):
        first.attachToDevice()
    first.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        first.detachFromDevice()
    assert torch.equal(second(X), -X)
    second.destroy()
    assert torch.equal(first(X), -X)


def test_a_model_dropped_inside_a_cycle_gives_up_its_ipu():
    options = poptorch.Options().useIpuId(2)
    owner = [negate(options)]
    owner[0](X)
    owner.append(owner)
    del owner
    assert torch.equal(negate(options)(X), -X)


@pytest.mark.parametrize(
    ("connection", "held"),
    [(ConnectionType.Always, 1), (ConnectionType.OnDemand, 0), (ConnectionType.Never, 0)],
)
def test_when_ipus_are_taken(connection, held):
    model = negate(poptorch.Options().connectionType(connection))
    model.compile(X)
    assert model.isCompiled()
    assert len(pool.holders()) == model.isAttachedToDevice() == held
    if connection == ConnectionType.Never:
        with pytest.raises(AssertionError, match="offline device"):
            model(X)
    else:
        assert torch.equal(model(X), -X)
        assert len(pool.holders()) == 1


@pytest.mark.parametrize("by_variable", [False, True])
def test_waiting_for_a_busy_pool(monkeypatch, by_variable):
    options = poptorch.Options().connectionType(ConnectionType.OnDemand)
    if by_variable:
        monkeypatch.setenv("POPTORCH_WAIT_FOR_IPU", "1")
    else:
        options.Tremula.attachTimeout(60)
    lease, model = pool.acquire(4), negate(options)
    model.compile(X)
    threading.Timer(0.1, lease.release).start()
    assert torch.equal(model(X), -X)


def test_ipus_come_in_powers_of_two():
    options = poptorch.Options().replicationFactor(3)
    with pytest.raises(poptorch.Error, match=r"use of 3 IPUs.*autoRoundNumIPUs"):
        negate(options)(X)
    model = negate(options.clone().autoRoundNumIPUs())
    assert torch.equal(model(X), -X)
    assert len(pool.holders()) == 4


def test_the_ipu_model_takes_nothing_from_the_pool():
    model = negate(poptorch.Options().useIpuModel(True).replicationFactor(6))
    assert torch.equal(model(X), -X)
    assert not pool.holders()


def test_hardware_queries(monkeypatch):
    assert [poptorch.ipuHardwareIsAvailable(n) for n in (1, 4, 8)] == [True, True, False]
    assert poptorch.ipuHardwareVersion() == 2
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    assert not poptorch.ipuHardwareIsAvailable()
