"""Optimisers with the SDK's extra settings. They also step on the CPU, as PyTorch's do.

Only the arguments that you pass can change after the model has compiled. The rest are
constants, which lets the engine leave their terms out; ``variable_attrs`` overrides this.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from poptorch._errors import require
from poptorch._logging import logger

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]

_STATE_VERSION = 1
_MOMENT_TYPES = {
    "accum_type": torch.float32,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


class VariableAttributes:
    """Which of an optimiser's attributes may change after the model has compiled."""

    def __init__(self, variable_attributes: list[str], allowed_attributes: list[str]) -> None:
        self._variable_attributes = variable_attributes
        self._allowed_attributes = allowed_attributes

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable_attributes

    def markAsConstant(self, attr: str) -> None:
        require(
            attr in self._allowed_attributes,
            f"Unknown attribute {attr}, allowed values: {self._allowed_attributes}",
        )
        self._variable_attributes = [name for name in self._variable_attributes if name != attr]

    def markAsVariable(self, attr: str) -> None:
        self.markAsConstant(attr)
        self._variable_attributes.append(attr)


class Optimizer(torch.optim.Optimizer):
    """The base of this module's optimisers: ``state_dict()`` includes the device's state."""

    _attributes: ClassVar[dict[str, Any]] = {}
    """The settings that belong to the whole optimiser, not to a group, with their defaults."""

    loss_scaling: float
    variable_attrs: VariableAttributes
    ipu_state_is_dirty = False
    """A loaded state has yet to reach the device."""
    host_state_is_dirty = False
    """The device has moved on since its state was last read."""
    _device_state: Any = None
    """Its ``read()`` gives the state of the executable that this optimiser last drove."""
    _ipu_state: dict[str, torch.Tensor] | None = None
    _ipu_param: dict[str, torch.Tensor] | None = None
    _ipu_param_as_read: dict[str, float] | None = None
    """The groups' values. They tell an edit from a ``param_groups`` that had moved on since."""

    def _initialise(self, arguments: dict[str, Any], **group_defaults: Any) -> None:
        """Sort a constructor's arguments into attributes, and settings for PyTorch's class."""
        given = {name: value for name, value in arguments.items() if value is not None}
        del given["self"]
        params = given.pop("params")
        variables = list(given)
        for name, default in {"loss_scaling": 1.0, **self._attributes}.items():
            value = given.pop(name, default)
            require(
                not name.endswith("accum_type") or value in (torch.float16, torch.float32),
                "Accumulation types must be either torch.float32 or torch.float16",
            )
            setattr(self, name, value)
        if group_defaults:
            super().__init__(params, group_defaults | given)
        else:
            super().__init__(params, **given)
        self.variable_attrs = VariableAttributes(variables, [*self.defaults, "loss_scaling"])

    def _read_device_state(self) -> None:
        if self.host_state_is_dirty:
            self._ipu_state, self._ipu_param = self._device_state.read()
            shared = self._device_state.parameters(exceptions={})
            self._ipu_param_as_read = {name: float(x) for name, x in shared.items()}
            self.host_state_is_dirty = False
        else:
            logger.debug("Using cached optimiser state dict")

    def _edits(self) -> dict[str, float]:
        """What the user changed in the ``ipu_param`` that was loaded."""
        given, read = self._ipu_param or {}, self._ipu_param_as_read
        return {k: float(x) for k, x in given.items() if read and float(x) != read.get(k)}

    def has_state(self) -> bool:
        return self._ipu_state is not None and self._ipu_param is not None

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's entries, with the device's tensors under ``ipu_state`` and ``ipu_param``."""
        self._read_device_state()
        return self.get_state_dict()

    def get_state_dict(self) -> dict[str, Any]:
        """Like ``state_dict()``, but with the device's tensors as they were last read."""
        return {
            "ipu_state": _shallow_copy(self._ipu_state),
            "ipu_param": _shallow_copy(self._ipu_param),
            "ipu_param_as_read": self._ipu_param_as_read,
            "ipu_version": _STATE_VERSION,
            **super().state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a ``state_dict()``. It reaches the device before the model next runs."""
        _check_state(state)
        super().load_state_dict(state)
        self.set_state_dict(state)

    def set_state_dict(self, state: dict[str, Any]) -> None:
        """Restore only the device's tensors, and leave the parameter groups as they are."""
        _check_state(state)
        self._ipu_state = _shallow_copy(state["ipu_state"])
        self._ipu_param = _shallow_copy(state["ipu_param"])
        self._ipu_param_as_read = state.get("ipu_param_as_read")
        self.ipu_state_is_dirty, self.host_state_is_dirty = True, False
        # No parameter group records the loss scale, yet SGD's velocity is a multiple of it.
        scale = (self._ipu_param or {}).get("lossScaling_FLOAT")
        if scale is not None and scale != torch.tensor(self.loss_scaling, dtype=scale.dtype):
            if self.variable_attrs.isConstant("loss_scaling"):
                logger.warning(
                    "The loaded state has loss_scaling=%g, but this optimiser keeps its constant "
                    "%g. Pass loss_scaling to the constructor to resume exactly.",
                    scale,
                    self.loss_scaling,
                )
            else:
                self.loss_scaling = float(scale)

    def __getstate__(self) -> dict[str, Any]:
        self._read_device_state()
        names = [*self._attributes, "loss_scaling", "variable_attrs", "_ipu_state", "_ipu_param"]
        own = {name: getattr(self, name) for name in (*names, "_ipu_param_as_read")}
        return super().__getstate__() | own | {"ipu_state_is_dirty": self.has_state()}


def _shallow_copy(tensors: dict[str, torch.Tensor] | None) -> dict[str, torch.Tensor] | None:
    return None if tensors is None else dict(tensors)


def _check_state(state: dict[str, Any]) -> None:
    if not state:
        raise RuntimeError("Cannot load optimizer state dictionary because it is empty.")
    if "ipu_state" not in state or "ipu_param" not in state:
        raise RuntimeError(
            "Only IPU optimizer states can be loaded onto the IPU. "
            "Load the state_dict() of a poptorch.optim optimiser."
        )
    if state.get("ipu_version", _STATE_VERSION) != _STATE_VERSION:
        raise RuntimeError(
            f"This optimiser state has format version {state['ipu_version']}, and this release "
            f"reads version {_STATE_VERSION}. Upgrade Tremula."
        )


class SGD(Optimizer, torch.optim.SGD):
    """``v = momentum * v + (1 - dampening) * (g + weight_decay * w)``, then ``w -= lr * v``.

    Unlike PyTorch's, it dampens the first step too. With ``use_combined_accum`` micro-batches
    add straight into the velocity, which is stored times ``velocity_scaling``; this saves one
    tensor for each weight. Otherwise the velocity is stored times ``loss_scaling``. Changing
    either scale does not rescale the stored velocity.
    """

    _attributes: ClassVar = {
        "use_combined_accum": False,
        "accum_type": torch.float32,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": float("inf"),
    }

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._initialise(locals() | {"velocity_scaling": None})
        if use_combined_accum:
            scale = 1.0 if velocity_scaling is None else velocity_scaling
            for group in (self.defaults, *self.param_groups):
                group.setdefault("velocity_scaling", scale)
            self.variable_attrs._allowed_attributes.append("velocity_scaling")
            if velocity_scaling is not None:
                self.variable_attrs.markAsVariable("velocity_scaling")
        elif velocity_scaling is not None:
            logger.warning(
                "velocity_scaling value ignored when using the separate variant "
                "(use_combined_accum=False), whose velocity is scaled by loss_scaling."
            )


class Adam(Optimizer, torch.optim.Adam):
    """Adam (Kingma and Ba, 2014), with weight decay added to the gradient."""

    _attributes: ClassVar = {**_MOMENT_TYPES, "max_grad_norm": float("inf")}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._initialise(locals())


class AdamW(Optimizer, torch.optim.AdamW):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2017).

    As in the SDK, the moments are corrected for bias whatever ``bias_correction`` says.
    """

    _attributes: ClassVar = Adam._attributes | {"bias_correction": True}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._initialise(locals())
        if bias_correction is not None and not bias_correction:
            logger.warning("As in the SDK, AdamW corrects bias even with bias_correction=False.")


class RMSprop(Optimizer, torch.optim.RMSprop):
    """RMSprop, with weight decay added to the gradient.

    ``use_tf_variant`` starts the mean square at one and puts ``eps`` under the root.
    """

    _attributes: ClassVar = {**_MOMENT_TYPES, "use_tf_variant": False}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._initialise(locals())


class LAMB(Optimizer):
    """LAMB (You et al., 2019): AdamW's step, times ``min(|w|, max_weight_norm) / |step|``."""

    _attributes: ClassVar = {**_MOMENT_TYPES, "bias_correction": True}
    bias_correction: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        self._initialise(
            locals(),
            lr=1e-3,
            betas=(0.9, 0.999),
            eps=1e-8,
            weight_decay=0.01,
            max_weight_norm=65500.0,
        )

    @property
    def max_weight_norm(self) -> float:
        return self.defaults["max_weight_norm"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update on the CPU, from the parameters' ``grad``."""
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, group)
        return loss

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state.update(
                step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
            )
        state["step"] += 1
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].lerp_(grad.square(), 1 - beta2)
        if self.bias_correction:
            mean = mean / (1 - beta1 ** state["step"])
            square = square / (1 - beta2 ** state["step"])
        step = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
        weight_norm, step_norm = weight.norm().clamp(max=group["max_weight_norm"]), step.norm()
        trust = weight_norm / step_norm if weight_norm > 0 and step_norm > 0 else 1.0
        weight.sub_(group["lr"] * trust * step)
