"""Arrays, devices and tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import popart
from popxl import dtypes
from popxl.fp8_utils import host_pow2scale_cast_from_fp8 as host_pow2scale_cast_from_fp8
from popxl.fp8_utils import host_pow2scale_cast_to_fp8 as host_pow2scale_cast_to_fp8

downcast_np_dtypes = {
    np.dtype(f"{kind}64"): np.dtype(f"{kind}32") for kind in ("int", "uint", "float")
}
_ATTACH_SECONDS = 10_000


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """A contiguous array. Without a ``dtype``, ``downcast`` narrows 64-bit types to 32 bits.

    The last two arguments are those of ``host_pow2scale_cast_to_fp8``, for a float8 ``dtype``.
    """
    if isinstance(x, np.memmap):
        _check_mapped(x, dtype)
    else:
        x = np.asarray(x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else x, order="C")

    if dtype not in (dtypes.float8_143, dtypes.float8_152):
        if log2_scale is not None or nan_on_overflow is not None:
            raise RuntimeError("log2_scale and nan_on_overflow are only for the float8 types.")
    elif dtype is not None and x.dtype != dtype.as_numpy():
        if x.dtype.kind != "f":
            raise TypeError(f"Type {x.dtype} is not supported for float8 tensors. Give floats.")
        return host_pow2scale_cast_to_fp8(x, dtype, log2_scale or 0, nan_on_overflow is not False)
    narrow = downcast_np_dtypes.get(x.dtype, x.dtype) if downcast else x.dtype
    return x.astype(narrow if dtype is None else dtype.as_numpy(), copy=copy)


def _check_mapped(x: np.memmap, dtype: dtypes.dtype | None) -> None:
    """It is used where it lies, so nothing may call for a copy."""
    start = "When passing a memory-mapped NumPy array,"
    if dtype is not None and dtype.as_numpy() != x.dtype:
        raise ValueError(f"{start} the `dtype` parameter must be None or {x.dtype}.")
    if not (x.flags.c_contiguous and x.flags.aligned):
        raise ValueError(f"{start} it must already be in C-ordered and aligned form.")
    if x.dtype in downcast_np_dtypes:
        raise ValueError(
            f"{start} the dtype {dtype} is not supported, as it requires downcasting from 64 bits."
        )


def table_to_string(
    rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True
) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = [delimiter.join(map(str.ljust, map(str, row), widths)) + "\n" for row in rows]
    if header and len(lines) > 1:
        lines.insert(1, "-" * len(lines[0]) + "\n")
    return "".join(lines)


def _to_device_info(
    device_type: str, num_ipus: int = 1, use_popdist: bool = False
) -> popart.DeviceInfo:
    """Hardware is an offline device until a session is entered, unless poprun has chosen it."""
    manager = popart.DeviceManager()
    if device_type == "cpu":
        if num_ipus > 1:
            raise ValueError(
                f"For a cpu device, multiple devices (provided: {num_ipus}) are not supported. "
                'Use "ipu_model" or "ipu_hw".'
            )
        return manager.createCpuDevice()
    if device_type == "ipu_model":
        return manager.createIpuModelDevice({"numIPUs": num_ipus})
    if device_type == "ipu_hw" and use_popdist:
        import popdist.popart

        return popdist.popart.getDevice(connectionType=popart.DeviceConnectionType.OnDemand)
    if device_type == "ipu_hw":
        return manager.createOfflineIpuFromDeviceInfo(_hardware(num_ipus))
    if isinstance(device_type, str) and device_type.lower().startswith(("ipu2", "ipu-pod", "bow-")):
        return manager.createOfflineIpuFromSystemString(device_type, num_ipus)
    raise ValueError(
        f"Incorrect device type provided: {device_type}. Use `ipu_hw`, `ipu_model` or `cpu`."
    )


def _hardware(num_ipus: int) -> popart.DeviceInfo:
    """Any free device of that size, chosen when it attaches."""
    device = popart.DeviceManager().tryAcquireAvailableDevice(
        num_ipus, connectionType=popart.DeviceConnectionType.OnDemand
    )
    if device is None:
        raise RuntimeError(
            f"Failed to acquire device with {num_ipus} IPUs. Enlarge the pool with TREMULA_IPUS."
        )
    return device


def _attach(device: popart.DeviceInfo) -> None:
    if device.attach():
        return
    popart.getLogger("popxl").warn(f"Waiting for {device.numIpus} IPUs: see `tremula devices`.")
    if obstacle := device._try_attach(_ATTACH_SECONDS):
        raise RuntimeError(f"Could not attach to a device. {obstacle}")
