"""The steps of optimisers. Each overwrites its first operand, except the three updaters.

A factor may be a number or a tensor.
"""

from typing import Any

import torch

from popart._internal.ir.base import Function
from popxl import dtypes
from popxl.ops.elementwise import factor, fitting, scaled
from popxl.ops.utils import emit, with_options
from popxl.tensor import Tensor

Factor = float | Tensor


def _accumulate(rule: Function, t: Tensor, X: Tensor, f: Factor | None) -> Tensor:
    def function(old: torch.Tensor, x: torch.Tensor, f: Any) -> torch.Tensor:
        x = x.reshape(old.shape) if x.numel() == old.numel() and x.shape != old.shape else x
        return rule(
            old, x.to(torch.promote_types(old.dtype, x.dtype)), factor(1 if f is None else f)
        )

    return emit(
        "Accumulate", *with_options(fitting(function), {"t": t, "X": X}, f=f), in_place=True
    )


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    """``t += f * X``."""
    return _accumulate(lambda old, x, f: old + scaled(x, f), t, X, f)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Tensor:
    """``t += f * X**2``."""
    return _accumulate(lambda old, x, f: old + scaled(x * x, f), t, X, f)


def _mean(old: torch.Tensor, x: torch.Tensor, step: Any) -> torch.Tensor:
    if not isinstance(step, torch.Tensor) and step == 0:
        return x.expand(old.shape) if x.shape != old.shape else x
    return old * (step / (step + 1)) + x * (1 / (step + 1))


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    """``t``, the mean of ``step`` values, becomes the mean of those and ``X``."""
    return _accumulate(_mean, t, X, t._ensure_tensor(step, dtypes.float32))


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """``t = f * t + (1 - f) * X``."""
    return _accumulate(lambda old, x, f: old * f + x * (1 - f), t, X, f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """``t = f * t + (1 - f) * X**2``."""
    return _accumulate(lambda old, x, f: old * f + x * x * (1 - f), t, X, f)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    """``t *= f``. The number 0 also clears NaN and infinity."""
    clears = not isinstance(f, Tensor) and f == 0
    rule = fitting(lambda old, f: torch.zeros_like(old) if clears else scaled(old, f))
    return emit("AccumulatorScale", *with_options(rule, {"t": t}, f=f), in_place=True)


def accumulator_zero_(t: Tensor) -> Tensor:
    return accumulator_scale_(t, 0.0)


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: Factor | None = None,
    W: Tensor | None = None,
) -> Tensor:
    """Add ``f * X`` where ``gather(t, indices, axis)`` would read. ``W`` only hints at a layout."""

    def function(old: torch.Tensor, x: torch.Tensor, at: torch.Tensor, f: Any, W: Any) -> Any:
        shape = list(old.shape)
        shape[axis] = at.numel()
        terms = scaled(x, 1 if f is None else f).reshape(shape).to(old.dtype)
        return old.index_add(axis, at.flatten().long(), terms)

    parts = with_options(function, {"t": t, "X": X, "indices": indices}, f=f, W=W)
    return emit("SparseAccumulate", *parts, in_place=True)


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """``t[...] = X``."""
    function = fitting(lambda old, x: x if x.numel() == old.numel() else x.expand(old.shape))
    return emit("CopyVarUpdate", function, {"t": t, "X": X}, in_place=True)


def _updater(
    first: Tensor,
    second: Tensor,
    weight: Tensor | None,
    step: Tensor | None,
    root: bool,
    **options: Any,
) -> Tensor:
    decays = isinstance(options["decay"], Tensor) or bool(options["decay"])
    if decays and weight is None:
        raise ValueError("Weight decay requires weight to not be None.")
    if step is not None and any(options[name] is None for name in ("beta1", "beta2")[: 1 + root]):
        raise ValueError("Bias correction requires both beta1 and beta2 to not be None.")

    def function(m: torch.Tensor, v: torch.Tensor, step: Any, weight: Any, **given: Any) -> Any:
        beta1, beta2, decay, eps = (factor(given[n]) for n in ("beta1", "beta2", "decay", "eps"))
        m, v, steps = m.float(), v.float(), [] if step is None else [step + 1]
        for count in (x.float().reshape(()) for x in steps):
            m = m * (1 / (1 - beta1**count))
            v = v * (1 / (1 - beta2**count)) if root else v
        direction = m / ((v.sqrt() if root else v) + eps)
        return [direction if weight is None else direction + weight * decay, *steps]

    moments = {"acc_first_order": first, "acc_second_order": second}
    decayed = weight if decays else None
    bound, inputs = with_options(function, moments, step=step, weight=decayed, **options)
    like = weight if weight is not None and decays else first
    written = None if step is None else len(moments)
    return emit("AdamUpdater", bound, inputs, like.dtype, "Updater", also_written=written)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-7,
) -> Tensor:
    """``m / (sqrt(v) + epsilon) + weight_decay * weight``.

    With a ``time_step``, it adds one to that in place, and first corrects both moments' bias.
    """
    options = {"decay": weight_decay, "beta1": beta1, "beta2": beta2, "eps": epsilon}
    return _updater(acc_first_order, acc_second_order, weight, time_step, True, **options)


lamb_updater = adam_updater


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-7,
) -> Tensor:
    """``m / (1 - beta1**step) / (v + epsilon) + weight_decay * weight``, after ``step += 1``."""
    if time_step is None:
        raise ValueError("AdaMax requires time_step to not be None.")
    options = {"decay": weight_decay, "beta1": beta1, "beta2": None, "eps": epsilon}
    return _updater(acc_first_order, acc_second_order, weight, time_step, False, **options)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Factor | None = None,
    max_weight_norm: Factor | None = None,
) -> Tensor:
    """LAMB's step: ``t -= learning_rate * min(sqrt(r1), max_weight_norm) / sqrt(r2) * x``.

    The ratio is 1 if ``r1``, ``r2`` or ``max_weight_norm`` is zero.
    """

    def function(old: torch.Tensor, step: torch.Tensor, *squares: Any, rate: Any, most: Any) -> Any:
        norm, size = (square.float().reshape(()).sqrt() for square in squares)
        limit = torch.zeros(()) + factor(torch.inf if most is None else most)
        ratio = torch.where((norm == 0) | (size == 0) | (limit == 0), 1, norm.minimum(limit) / size)
        return old - step * scaled(ratio, 0 if rate is None else rate)

    inputs = {"t": t, "x": x, "r1": r1, "r2": r2}
    parts = with_options(fitting(function), inputs, rate=learning_rate, most=max_weight_norm)
    return emit("AdamVarUpdate", *parts, in_place=True, apart=True)
