"""What ``tremula.compile`` must know of eager PyTorch's state: hooks, autocast and optimisers."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_HOOKS, _LATE_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
any_autocast = torch._C._is_any_autocast_enabled
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
outside_transforms = temporarily_clear_interpreter_stack
"""Leaves ``torch.func``'s transforms for a while."""


def have_gradient_hooks(tensors: Sequence[Tensor]) -> bool:
    return any(map(_HOOKS, tensors)) or any(map(_LATE_HOOKS, tensors))


def has_plain_step(optimizer: Optimizer) -> bool:
    """Whether ``optimizer.step()`` does nothing besides what its class does."""
    own = vars(optimizer).get("step")
    counts_calls = hasattr(own, "_wrapped_by_lr_sched")
    plain = own is None or (counts_calls and own.__wrapped__ is type(optimizer).step)
    return plain and not (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def note_step(optimizer: Optimizer) -> None:
    """Schedulers warn if they find that the optimiser has not stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def unhooked_step(optimizer: Optimizer) -> Callable[..., Any]:
    """The class's ``step``, without the wrapper that runs hooks and informs the profiler."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step
