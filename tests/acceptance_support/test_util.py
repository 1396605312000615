"""The devices that PopART's acceptance tests ask for under the name ``test_util``."""

import contextvars
import functools

import popart

_kind = contextvars.ContextVar("kind", default=popart.DeviceType.Cpu)


def ipu_available(numIPUs=1):
    return bool(popart.DeviceManager().enumerateDevices(numIpus=numIPUs))


def create_test_device(numIpus=1, pattern=popart.SyncPattern.Full):
    """Of the kind that the running test's decorator asked for."""
    manager = popart.DeviceManager()
    if _kind.get() is popart.DeviceType.Ipu:
        on_demand = popart.DeviceConnectionType.OnDemand
        return manager.acquireAvailableDevice(numIpus, pattern=pattern, connectionType=on_demand)
    if _kind.get() is popart.DeviceType.IpuModel:
        return manager.createIpuModelDevice({"numIPUs": numIpus})
    return manager.createCpuDevice()


def _requires(kind, test):
    @functools.wraps(test)
    def on_device(*args, **kwargs):
        context = contextvars.copy_context()
        context.run(_kind.set, kind)
        context.run(test, *args, **kwargs)

    return on_device


requires_ipu = functools.partial(_requires, popart.DeviceType.Ipu)
requires_ipu_model = functools.partial(_requires, popart.DeviceType.IpuModel)
