"""Sessions: a model, compiled for a device."""

from typing import TYPE_CHECKING

from popart._builder.files import PathLike
from popart._data_flow import DataFlow, InputShapeInfo
from popart._devices import DeviceInfo
from popart._errors import OutOfMemoryException as OutOfMemoryException
from popart._errors import translated
from popart._optimizers import Optimizer
from popart._options import SessionOptions
from popart._patterns import Patterns
from popart._session.core import require
from popart._session.storage import Session

if TYPE_CHECKING:
    from popart._internal.ir import Ir
    from popart._internal.session import IrSession

__all__ = ["InferenceSession", "TrainingSession"]


class InferenceSession(Session):
    """Runs a model. Its weights are frozen, unless ``constantWeights`` is turned off."""

    def __init__(
        self,
        fnModel: bytes | PathLike,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)

    @staticmethod
    def fromIr(ir: "Ir", deviceInfo: DeviceInfo, name: str = "fromIr") -> "IrSession":
        """A session for a graph that PopXL has built: ``popxl.Ir._pb_ir``."""
        from popart._internal.session import IrSession

        return IrSession(ir, deviceInfo)


class TrainingSession(Session):
    """Trains a model's floating-point initializers to lower the tensor that ``loss`` names."""

    def __init__(
        self,
        fnModel: bytes | PathLike,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(loss, str):
            raise TypeError(f"loss must be the name of one tensor, not {loss!r}.")
        settings = inputShapeInfo, patterns, userOptions, name
        optimizer = require("optimizer", optimizer, Optimizer)
        super().__init__(fnModel, dataFlow, deviceInfo, *settings, loss, optimizer)

    def getTensorIds(self) -> set[str]:
        return self.getAllTensorIds()

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Take new values for those that are not constant. Nothing is compiled again."""
        assert self._binding is not None
        self._binding.replace(require("optimizer", optimizer, Optimizer))
        with translated():
            self._executable.set_hyper(self._binding.hyper, self._binding.loss_scale)

    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Give every instance the host weights of one. ``weightsFromHost`` then sends them."""
        with translated():
            self._weights.broadcast(rootRank)
