"""What goes into a session and what comes out: input shapes, batches per step, and anchors."""

import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from popart._enums import AnchorReturnTypeId, ExchangeStrategy, TileSet
from popart._errors import popart_exception

if TYPE_CHECKING:
    from popart._tensor_info import TensorInfo

__all__ = ["AnchorReturnType", "DataFlow", "InputShapeInfo"]

_KINDS = {kind.name.lower(): kind for kind in AnchorReturnTypeId}
_NO_PERIOD = "A return period should not be supplied for this anchor return type"


class AnchorReturnType:
    """Which values of a tensor a run returns: ``All``, ``Final``, ``Sum`` or ``EveryN``."""

    def __init__(
        self,
        anchorReturnTypeString: str,
        returnPeriod: int | TileSet | None = None,
        tileSet: TileSet | ExchangeStrategy = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
    ) -> None:
        if isinstance(tileSet, ExchangeStrategy):  # The form without a period.
            exchangeStrategy, tileSet = tileSet, TileSet.Compute
        if isinstance(returnPeriod, TileSet):
            tileSet, returnPeriod = returnPeriod, None
        kind = _KINDS.get(str(anchorReturnTypeString).lower())
        if kind is None:
            raise popart_exception(
                f"Invalid anchor return type ID supplied: {anchorReturnTypeString}"
            )
        if kind is not AnchorReturnTypeId.EveryN:
            if returnPeriod is not None:
                raise popart_exception(_NO_PERIOD)
        elif returnPeriod is None:
            raise popart_exception("Must specify return period with option 'EVERYN'")
        elif returnPeriod <= 0:
            raise popart_exception("Anchor return period must be greater than zero")
        self._kind, self._period = kind, operator.index(returnPeriod or 1)
        self._tile_set, self._strategy = TileSet(tileSet), ExchangeStrategy(exchangeStrategy)

    def id(self) -> AnchorReturnTypeId:
        return self._kind

    def rp(self) -> int:
        if self._kind is not AnchorReturnTypeId.EveryN:
            raise popart_exception(_NO_PERIOD)
        return self._period

    def tileSet(self) -> TileSet:
        return self._tile_set

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._strategy

    def __repr__(self) -> str:
        period = f", {self._period}" if self._kind is AnchorReturnTypeId.EveryN else ""
        return f"AnchorReturnType({self._kind.name!r}{period})"


class DataFlow:
    """How many batches one run takes, and the tensors that it returns.

    ``anchorTensors`` maps names to return types, or lists names that share ``anchorReturnType``.
    """

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] | None = None,
    ) -> None:
        anchors = anchorTensors if anchorIds is None else anchorIds
        if isinstance(anchors, str):
            raise TypeError(f"Anchors come in a list or a dict: write [{anchors!r}].")
        if not isinstance(anchors, Mapping):
            anchors = dict.fromkeys(anchors, anchorReturnType or AnchorReturnType("All"))
        for name, art in anchors.items():
            if not isinstance(name, str) or not isinstance(art, AnchorReturnType):
                raise TypeError(f"Expected a name and an AnchorReturnType, not {name!r}: {art!r}.")
        self._anchors = dict(sorted(anchors.items()))
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        batches = operator.index(batchesPerStep)
        if batches <= 0:
            raise popart_exception("'Batches per step' must be greater than zero")
        for name, art in self._anchors.items():
            if art.id() is AnchorReturnTypeId.EveryN and batches % art.rp():
                raise popart_exception(
                    f"Return period must be a factor of the number of batches per step, but "
                    f"anchor '{name}' has {art.rp()}, and there are {batches} batches."
                )
        self._batches = batches

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, name: str) -> bool:
        return name in self._anchors

    def art(self, name: str) -> AnchorReturnType:
        if name not in self._anchors:
            raise popart_exception(f"Tensor {name} is not an anchor")
        return self._anchors[name]


class InputShapeInfo:
    """The shapes of those inputs that a model leaves open, for one micro-batch."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, name: str, info: "TensorInfo") -> None:
        self._infos[name] = info

    def has(self, name: str) -> bool:
        return name in self._infos

    def get(self, name: str) -> "TensorInfo":
        if name not in self._infos:
            raise popart_exception(f"InputShapeInfo has no tensor '{name}'.")
        return self._infos[name]

    def getAllTensorIds(self) -> list[str]:
        return list(self._infos)
