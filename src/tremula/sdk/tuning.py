"""``options.Tremula``: the settings that both front ends add to the SDK's."""

from typing import Any, Self


class TuningOptions:
    """Those left unset come from the ``TREMULA_*`` variables."""

    __slots__ = ()

    def backend(self, name: str) -> Self:
        """``direct`` runs at once, ``inductor`` compiles, ``auto`` compiles when it will pay."""
        return self._tune(backend=name)

    def maxFusion(self, micro_batches: int | None) -> Self:
        """The most micro-batches to run as one computation. 1 is off, and None is no limit."""
        return self._tune(max_fusion=micro_batches)

    def fusionBudgetMB(self, megabytes: int) -> Self:
        """The activation memory that fused micro-batches may take together."""
        return self._tune(fusion_budget_mb=megabytes)

    def mergeStages(self, merge: bool = True) -> Self:
        """Run pipeline stages as one graph when they all share a real device."""
        return self._tune(merge_stages=merge)

    def kernels(self, use: bool = True) -> Self:
        """Use Tremula's own kernels. Without them, all arithmetic is PyTorch's."""
        return self._tune(kernels=use)

    def _tune(self, **values: Any) -> Self:
        """Check ``values`` as fields of the Plan's Tuning, and keep them."""
        raise NotImplementedError
