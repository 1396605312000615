"""Warnings, each given once, where the SDK's meaning silently differs from PyTorch's."""

import contextlib
import operator
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from poptorch._executor.arguments import Args
from poptorch._executor.host_weights import HostWeights, named_tensors
from poptorch._executor.optimizer_binding import OptimizerBinding
from poptorch._logging import warn_once
from tremula._torch.modules import DROPOUTS, NORMALISATIONS, has_step_hooks
from tremula.capture.containers import flatten, open_objects
from tremula.capture.host_randomness import watching_host_randomness
from tremula.errors import describe_source
from tremula.graph import ancestors, descendants, family_of, is_view, value
from tremula.program import LOSS, Program, note, passes_gradient

aten = torch.ops.aten
_KEEPING_THE_SUM = (aten.sum, aten.clone, aten._to_copy)
_ALWAYS_CHECKED = 8
"""The first calls. After them, checks take about a hundredth of the time."""
_AGAIN = "Call destroy(), so that the model compiles again."


class Differences:
    """Watches one wrapper. ``model`` is its shallow copy of ``user_model``."""

    def __init__(self, model: Any, user_model: Any, binding: OptimizerBinding | None) -> None:
        self._model, self._user_model, self._binding = model, user_model, binding
        self._mode_when_wrapped = getattr(user_model, "training", None)
        self._said: set[str] = set()
        self._layers: list[nn.Module] = []
        self._modes: list[bool] = []
        self._frozen: set[str] = set()
        self._calls, self._next_check = 0, 0.0

    def _warn(self, message: str, *details: Any) -> None:
        warn_once(self._said, message, *details)

    @contextlib.contextmanager
    def during_capture(self, arguments: Args) -> Iterator[None]:
        for name, argument in (
            *zip(arguments.arg_names, arguments.args, strict=True),
            *arguments.kwargs.items(),
        ):
            if len(flatten(open_objects(argument, lambda _: True))) > len(flatten(argument)):
                self._warn(
                    "The argument %s holds tensors in an object that PopTorch cannot look into, "
                    "so their present values become constants. Use a dataclass, or "
                    "poptorch.registerCustomArgParser().",
                    name,
                )
        modules = list(self._model.modules()) if isinstance(self._model, nn.Module) else []
        self._layers = [layer for layer in modules if isinstance(layer, (DROPOUTS, NORMALISATIONS))]
        self._modes, self._frozen = [layer.training for layer in self._layers], self._now_frozen()
        self._calls = 0
        attributes = (item for layer in modules for item in vars(layer).values())
        with watching_host_randomness(self._drawn, attributes), self._watching_the_roots_mode():
            yield

    def _drawn(self, name: str, source: str | None) -> None:
        self._warn(
            "forward() draws from %s, but runs only once, so every call gets the same random "
            "numbers. Draw them with torch, or pass them in as an input.%s",
            name,
            describe_source(source),
        )

    @contextlib.contextmanager
    def _watching_the_roots_mode(self) -> Iterator[None]:
        """The copy shares its layers with the user's model, but has its own ``training``."""
        model, mode = self._model, self._mode_when_wrapped
        if (
            getattr(self._user_model, "training", None) == mode
            or vars(model).get("training") != mode
        ):
            yield
            return

        def read(_: nn.Module) -> bool:
            self._warn(
                "forward() reads self.training, which is still %s, as it was when the model was "
                "wrapped. Call train() or eval() before wrapping it.",
                mode,
            )
            return vars(model)["training"]

        watched = property(read, lambda _, new: vars(model).update(training=new))
        original = type(model)
        members = {"training": watched, "__module__": original.__module__}
        object.__setattr__(model, "__class__", type(original.__name__, (original,), members))
        try:
            yield
        finally:
            object.__setattr__(model, "__class__", original)

    def after_capture(self, program: Program, marked_by_user: bool) -> None:
        if self._binding is None:
            return
        loss, optimizer = program.graph.outputs[LOSS], self._binding.optimizer
        if program.parameters and not program.trainable:
            self._warn(
                "Nothing will train: no weight has a gradient for the loss, which may be a metric "
                "under no_grad. Pass the real loss through poptorch.identity_loss().%s",
                describe_source(note(loss).source),
            )
        elif not marked_by_user and (later := _arithmetic_after(loss, program)):
            self._warn(
                "The model trains on the result of PyTorch's loss function, so this arithmetic "
                "changes only what is returned. To train on it, pass the final loss through "
                "poptorch.identity_loss().%s",
                describe_source(note(later).source),
            )
        grouped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        tensors = named_tensors(self._model)
        if outside := [name for name in program.trainable if id(tensors[name]) not in grouped]:
            self._warn(
                "%d parameters, such as %s, are in none of the optimiser's groups, and will train "
                "with its defaults. To freeze them, set requires_grad=False.",
                len(outside),
                outside[0],
            )

    def before_call(self, weights: HostWeights) -> None:
        self._calls += 1
        if self._binding is not None and not (torch.is_grad_enabled() or self._user_model.training):
            self._warn(
                "Every call of a trainingModel updates the weights, even after eval() and under "
                "no_grad. To validate, use poptorch.inferenceModel()."
            )
        started = time.perf_counter()
        if self._calls <= _ALWAYS_CHECKED or started > self._next_check:
            self._check_the_model(weights)
            if self._binding is not None:
                self._check_the_optimizer(self._binding)
            self._next_check = started + 100 * (time.perf_counter() - started)

    def _now_frozen(self) -> set[str]:
        return {name for name, x in named_tensors(self._model).items() if not x.requires_grad}

    def _check_the_model(self, weights: HostWeights) -> None:
        if edited := weights.edited(self._model):
            self._warn(
                "%s has changed on the host, but the compiled model has its own copy. Call "
                "copyWeightsToDevice(), or load through the wrapper's load_state_dict().",
                edited[0],
            )
        if self._binding is not None and (changed := self._frozen ^ self._now_frozen()):
            self._warn(
                f"The requires_grad of %s has changed, but was read when compiling. {_AGAIN}",
                min(changed),
            )
        if [layer.training for layer in self._layers] != self._modes:
            self._warn(
                "Dropout and normalisation keep the mode that they were compiled in, whatever "
                f"train() or eval() has set since. If the new mode is meant: {_AGAIN}"
            )

    def _check_the_optimizer(self, binding: OptimizerBinding) -> None:
        optimizer = binding.optimizer
        if binding.has_unapplied_changes():
            self._warn(
                "The optimiser's settings have changed, but take effect only at "
                "setOptimizer(optimizer). Call it after each step of a scheduler."
            )
        if has_step_hooks(optimizer):
            self._warn(
                "The optimiser's step hooks never run: the update is compiled. Do their work "
                "between calls, followed by copyWeightsToDevice() if it changes weights."
            )
        if type(optimizer) is torch.optim.SGD and any(
            group["dampening"] for group in optimizer.param_groups
        ):
            self._warn(
                "Unlike PyTorch's, this SGD applies dampening on the first step too, and without "
                "momentum. Use poptorch.optim.SGD if that is meant."
            )


def _arithmetic_after(loss: fx.Node, program: Program) -> fx.Node | None:
    """The first operator that makes, out of the loss, another result that looks like a loss."""

    def keeps_the_sum(node: fx.Node) -> bool:
        family = family_of(node)
        if family is aten.mean:
            return value(node.all_input_nodes[0]).numel() == 1
        return is_view(node) or family in _KEEPING_THE_SUM or node.target is operator.getitem

    graph = program.graph
    results = [node for key, node in graph.outputs.items() if key.kind == "output"]
    same, derived = descendants([loss], keeps_the_sum), descendants([loss], passes_gradient)
    if not same.isdisjoint(results):  # Then a function of it alone, like perplexity, is a metric.
        weights = [n for k, n in graph.inputs.items() if k.name in program.parameters]
        derived &= descendants(weights, lambda node: node is not loss and passes_gradient(node))
    found = (derived - same) & ancestors(results, passes_gradient)
    return min(found, default=None)
