"""How an input reaches the replicas."""

from popart._enums import ExchangeStrategy, ReplicatedStreamMode, TileSet


class InputSettings:
    """``InputSettings(tileSet, exchangeStrategy)`` or ``InputSettings(replicatedStreamMode)``.

    The tile set and the exchange strategy are hints.
    """

    def __init__(
        self,
        tileSet: TileSet | ReplicatedStreamMode = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
        *,
        relicatedStreamMode: ReplicatedStreamMode = ReplicatedStreamMode.Replicate,  # Sic.
    ) -> None:
        if isinstance(tileSet, ReplicatedStreamMode):
            relicatedStreamMode = tileSet
            tileSet = TileSet.Compute
        self._tile_set = TileSet(tileSet)
        self._strategy = ExchangeStrategy(exchangeStrategy)
        self._mode = ReplicatedStreamMode(relicatedStreamMode)

    def tileSet(self) -> TileSet:
        return self._tile_set

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._strategy

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return self._mode
