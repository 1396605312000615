"""How many virtual IPUs a model takes, and its hold on them."""

import math
import os

from poptorch._errors import create_error, require
from poptorch._logging import logger
from poptorch.enums import ConnectionType
from poptorch.options import Options
from tremula.runtime import pool
from tremula.runtime.claim import Claim
from tremula.runtime.executable import Executable

_IPU_VERSION = 2
_PROCESS_LIMIT = 64


def environment_flag(name: str) -> bool:
    text = os.environ.get(name, "").strip() or "0"
    if not text.isdecimal():
        raise create_error(f"{name} must be 0 or 1, not {text!r}. Correct or unset it.")
    return int(text) != 0


def _model_by_default() -> bool:
    return environment_flag("POPTORCH_IPU_MODEL") or environment_flag("POPTORCH_SMALL_IPU_MODEL")


def hardware_version(num_ipus: int = 1) -> int:
    """The version of the pool's IPUs, or 0 if it has too few or the IPU model replaces them."""
    return 0 if _model_by_default() or not 1 <= num_ipus <= pool.size() else _IPU_VERSION


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Whether the pool of virtual IPUs has this many, free or not."""
    return hardware_version(num_ipus) != 0


def ipuHardwareVersion() -> int:
    require(ipuHardwareIsAvailable(), "No IPU hardware available on this system")
    return _IPU_VERSION


class Device:
    """A model's claim on IPUs. Making one checks that the claim could ever be met."""

    def __init__(self, ipus: int, options: Options) -> None:
        self._ipus = ipus
        self._id = getattr(options, "ipu_id", None)
        self._timeout = options.Tremula._attach_timeout
        offline = options.connection_type == ConnectionType.Never
        if options.exists("use_model"):
            simulated = options.use_model
            state = "Enabled" if options.use_model else "Disabled"
            logger.info("From the user configuration: Ipu model: %s", state)
        else:
            simulated = _model_by_default()
        if ipus > (limit := max(_PROCESS_LIMIT, pool.size())):
            raise create_error(
                f"Too many IPUs requested ({ipus}). Experiments that need more than {limit} IPUs "
                "require distributed execution."
            )
        if offline and self._id is not None:
            raise create_error(
                "Offline compilation targeting a specific id not supported. Remove useIpuId()."
            )
        if not offline and not simulated:
            _check_power_of_two(ipus, options.auto_round_num_ipus)
        self._claim, self._simulated = Claim(ipus, simulated), simulated

    @property
    def attached(self) -> bool:
        return self._claim.held

    def attach(self, executable: Executable) -> None:
        timeout = self._timeout or (math.inf if environment_flag("POPTORCH_WAIT_FOR_IPU") else 0)
        self._claim.acquire(self._id, timeout, _log_wait)
        if not self._simulated:
            logger.debug("Acquired %d IPU(s): running on device Id %d.", self._ipus, self._claim.id)
        try:
            self._claim.attach(executable)
        except BaseException:
            self.release()
            raise
        logger.debug("Attached to device %d", self._claim.id)

    def compile(self, executable: Executable) -> None:
        """Compile for the devices that the model has, or would have."""
        try:
            self._claim.attach(executable)
            executable.compile(logger.debug)
        finally:
            if not self.attached:
                self._claim.detach()

    def detach(self) -> None:
        device_id = self._claim.id
        self._claim.detach()
        logger.debug("Detached from device %d", device_id)

    def release(self) -> None:
        """Give the IPUs back without moving the executable's state off them."""
        self._claim.release()


def _log_wait(busy: pool.BusyError) -> None:
    logger.info("No IPU available, sleeping until one is. %s", busy.message)


def _check_power_of_two(ipus: int, round_up: bool) -> None:
    reserved = pool.group_size(ipus)
    if reserved == ipus:
        return
    reason = "because PopTorch must reserve a power of 2 or maximum of 64 IPUs per process"
    if not round_up:
        raise create_error(
            f"The model specifies the use of {ipus} IPUs, however PopTorch must reserve a minimum "
            f"of {reserved} in order to allow the model to run, {reason}. Please reconfigure your "
            "model to use a different number of IPUs or set "
            "poptorch.Options().autoRoundNumIPUs(True)."
        )
    logger.warning(
        f"Reserving {reserved} IPUs when the model specifices the use of only {ipus}, {reason}. "
        f"{reserved - ipus} will be reserved but not used."
    )
