"""The one search behind them all."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.no_grad()
def closest(
    x: Tensor,
    y: Tensor,
    count: int,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    *,
    within: float = math.inf,
    cosine: bool = False,
    itself: bool = True,
) -> Tensor:
    """Pairs of a point of ``y`` and each of the ``count`` closest of ``x`` in its own graph."""
    x, y = (p.reshape(len(p), -1).to(torch.result_type(p, 1.0)) for p in (x, y))
    if cosine:
        x, y = F.normalize(x), F.normalize(y)
    distances = (y[:, None] - x).square().sum(-1)
    allowed = distances <= within**2
    if batch_x is not None or batch_y is not None:
        graphs = [p.new_zeros(len(p)) if b is None else b for p, b in ((y, batch_y), (x, batch_x))]
        allowed &= graphs[0][:, None] == graphs[1]
    rows = torch.arange(len(y), device=y.device)[:, None]
    if not itself:
        allowed &= rows != rows.T
    count = min(count, len(x) - (not itself))
    # Stable, so that ties fall alike on every device.
    distances, columns = distances.where(allowed, math.inf).sort(stable=True)
    found = distances[:, :count] < math.inf
    return torch.stack([rows.where(found, -1), columns[:, :count].where(found, -1)]).flatten(1)


def directed(pairs: Tensor, flow: str) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise AssertionError(f"flow is source_to_target or target_to_source, not {flow!r}.")
    return pairs.flip(0) if flow == "source_to_target" else pairs
