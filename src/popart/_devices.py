"""Devices: groups of virtual IPUs from the pool, and the host devices that need no lease."""

import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from popart._enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from popart._errors import popart_exception, popart_runtime_error, poplar_exception, translated
from tremula.errors import DeviceError
from tremula.runtime import pool
from tremula.runtime.claim import Claim

if TYPE_CHECKING:
    import torch

    from tremula.runtime.executable import Executable

__all__ = ["DeviceInfo", "DeviceManager", "syncPatternFromString", "syncPatternToString"]

_TILES, _FEW_TILES = 1472, 4
_ALWAYS = DeviceConnectionType.Always
_SIZES = ("numIPUs", "tilesPerIPU", "ipuVersion")
_HOST_OPTIONS = {
    DeviceType.IpuModel: (*_SIZES, "compileIPUCode"),
    DeviceType.Sim: _SIZES,
    DeviceType.OfflineIpu: (*_SIZES, "syncPattern", "gatewayMode"),
}


def syncPatternToString(pattern: SyncPattern) -> str:
    return str(SyncPattern(pattern))


def syncPatternFromString(text: str) -> SyncPattern:
    for pattern in SyncPattern:
        if str(pattern) == text:
            return pattern
    raise popart_exception(f"Unknown syncPattern setting: {text}")


class DeviceInfo:
    """A device, from ``DeviceManager``. As a context manager, it detaches at the end."""

    def __init__(
        self,
        kind: DeviceType,
        ipus: int,
        tiles: int,
        *,
        version: str = "ipu2",
        connection: DeviceConnectionType = _ALWAYS,
        device_id: int = 0,
        pinned: bool = True,
    ) -> None:
        self._kind, self._ipus, self._tiles, self._version = kind, ipus, tiles, version
        self._connection, self._id, self._pinned = connection, device_id, pinned
        self._timeout = DeviceManager._timeout
        self._claim = Claim(ipus, simulated=kind not in (DeviceType.Ipu, DeviceType.OfflineIpu))

    type = property(lambda self: self._kind)
    connectionType = property(lambda self: self._connection)
    id = property(lambda self: self._id)
    numIpus = property(lambda self: self._ipus)
    tilesPerIPU = tilesPerIpu = property(lambda self: self._tiles)
    version = ipuVersion = property(lambda self: self._version)
    isAttached = property(lambda self: self._claim.held)
    numWorkerContexts = property(lambda self: 1 if self._kind is DeviceType.Cpu else 6)

    @property
    def driverIds(self) -> list[int]:
        return list(pool.group(self._id).ipus) if self._kind is DeviceType.Ipu else []

    def attach(self) -> bool:
        """Take the IPUs. False if somebody else holds them."""
        return self._try_attach(0) is None

    def tryAttachUntilTimeout(self) -> bool:
        return self._try_attach(self._timeout) is None

    def detach(self) -> None:
        """Give the IPUs back. Sessions keep their weights, and attach again when they run."""
        self._claim.detach()

    def _try_attach(self, timeout: float) -> str | None:
        """Returns what stands in the way."""
        if self._kind is DeviceType.OfflineIpu:
            raise popart_exception("Cannot attach to offline device")
        if not self.isAttached:
            wanted = self._id if self._pinned or not pool.holders(self._id) else None
            with translated():
                try:
                    self._claim.acquire(wanted, timeout)
                except pool.BusyError as error:
                    return str(error)
            self._id = self._claim.id
        return None

    def _load(self, executable: "Executable") -> None:
        """Attach, if need be, and put an executable's state on the real devices."""
        if obstacle := self._try_attach(self._timeout):
            raise popart_runtime_error(f"Failed to attach to device. {obstacle}")
        with translated():
            self._claim.attach(executable)

    def _real_devices(self, count: int) -> "list[torch.device]":
        return self._claim.devices(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return (
            f"DeviceInfo({self._kind}, id {self._id}, {self._ipus} IPUs, "
            f"{'attached' if self.isAttached else 'detached'})"
        )


def _host_device(kind: DeviceType, options: Mapping[str, Any]) -> DeviceInfo:
    for key in options:
        if key not in _HOST_OPTIONS[kind]:
            raise popart_exception(
                f"Invalid option `{key}' for device type {kind}. "
                f"Valid options are {', '.join(_HOST_OPTIONS[kind])}."
            )

    def number(key: str, default: int) -> int:
        text = str(options.get(key) or default)
        if not text.isdecimal() or not int(text):
            raise popart_exception(f"The device option {key} must be above zero, not {text!r}.")
        return int(text)

    offline = kind is DeviceType.OfflineIpu
    syncPatternFromString(str(options.get("syncPattern", "full")))
    return DeviceInfo(
        kind,
        number("numIPUs", 1),
        number("tilesPerIPU", _TILES if offline else _FEW_TILES),
        version=str(options.get("ipuVersion", "ipu2")),
        connection=DeviceConnectionType.Never if offline else _ALWAYS,
    )


def _connection(kind: DeviceConnectionType) -> DeviceConnectionType:
    if kind == DeviceConnectionType.Never:
        raise popart_exception(
            "Trying to acquire a hardware device when connectionType is "
            "DeviceConnectionType::Never. For offline compilation, use createOfflineIPUDevice"
        )
    return DeviceConnectionType(kind)


class DeviceManager:
    """As in the SDK, all managers of a process are one: they share the time-out."""

    _timeout: ClassVar[float] = 0

    def setOnDemandAttachTimeout(self, attachTimeout: float) -> None:
        """How many seconds devices that are made from now on wait for their IPUs."""
        if not attachTimeout >= 0:
            raise popart_exception(f"The time-out must be 0 or more seconds, not {attachTimeout}.")
        DeviceManager._timeout = attachTimeout

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu, 1, 1, version="cpu")

    def createIpuModelDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _host_device(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _host_device(DeviceType.Sim, opts)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _host_device(DeviceType.OfflineIpu, opts)

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        sizes = (deviceInfo.numIpus, deviceInfo.tilesPerIPU, deviceInfo.ipuVersion)
        return self.createOfflineIPUDevice(dict(zip(_SIZES, sizes, strict=True)))

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> DeviceInfo:
        return self.createOfflineIPUDevice({"numIPUs": numIpus, "ipuVersion": system})

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = _ALWAYS,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        """The devices with exactly ``numIpus`` IPUs, free or not. None is attached."""
        if deviceType == DeviceType.Cpu:
            return [self.createCpuDevice()] if numIpus == 1 else []
        if deviceType != DeviceType.Ipu:
            options = {"numIPUs": numIpus, "tilesPerIPU": tilesPerIPU}
            return [_host_device(DeviceType(deviceType), options)]
        tiles, connection = tilesPerIPU or _TILES, DeviceConnectionType(connectionType)
        with translated():
            return [
                DeviceInfo(DeviceType.Ipu, numIpus, tiles, connection=connection, device_id=g.id)
                for g in pool.groups()
                if len(g.ipus) == numIpus
            ]

    def tryAcquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = _ALWAYS,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo | None:
        """A free device, or None. On demand, it is chosen only when it attaches."""
        if numIpus < 1 or numIpus != pool.group_size(numIpus):
            raise popart_exception(
                f"You have attempted to acquire {numIpus} IPUs. The number of IPUs requested "
                "must be a power of two"
            )
        connection = _connection(connectionType)
        devices = self.enumerateDevices(pattern, numIpus, DeviceType.Ipu, connection, tilesPerIpu)
        if selectionCriterion == DeviceSelectionCriterion.Random:
            random.Random().shuffle(devices)
        for device in devices:
            device._pinned = connection is _ALWAYS
            if connection is not _ALWAYS or device.attach():
                return device
        return None

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = _ALWAYS,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        device = self.tryAcquireAvailableDevice(
            numIpus, tilesPerIpu, pattern, connectionType, selectionCriterion
        )
        if device is None:
            raise popart_exception(
                f"Failed to acquire device with {numIpus} IPUs. Ensure that there are sufficient "
                f"IPUs available: {len(pool.holders())} of the pool's {pool.size()} are in use. "
                "Detach a device, or enlarge the pool with TREMULA_IPUS."
            )
        return device

    def tryAcquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = _ALWAYS,
    ) -> DeviceInfo | None:
        connection = _connection(connectionType)
        try:
            ipus = len(pool.group(id).ipus)
        except DeviceError as error:
            raise poplar_exception(str(error)) from error
        device = DeviceInfo(DeviceType.Ipu, ipus, _TILES, connection=connection, device_id=id)
        return device if connection is not _ALWAYS or device.attach() else None

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = _ALWAYS,
    ) -> DeviceInfo:
        device = self.tryAcquireDeviceById(id, pattern, connectionType)
        if device is None:
            owners = ", ".join(map(str, sorted(set(pool.holders(id).values()))))
            raise popart_exception(
                f"Failed to acquire device with id '{id}'. Process {owners} holds its IPUs: "
                "detach it there, or name another device."
            )
        return device
