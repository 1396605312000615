"""Records modules' backward hooks as gradient rules."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tremula._torch.modules import backward_hooks
from tremula.capture.recorder import Recorder
from tremula.capture.scope import current_recorder


@contextlib.contextmanager
def recording_backward_hooks(module: nn.Module) -> Iterator[None]:
    recorder = current_recorder()
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            before, after, old_style = backward_hooks(layer)
            if old_style:
                warnings.warn(
                    "A hook from register_backward_hook() does not run in a compiled model. "
                    "Use register_full_backward_hook().",
                    stacklevel=1,
                )
            if before or after:
                hooks = _Hooks(recorder, before, after)
                stack.enter_context(layer.register_forward_pre_hook(hooks.enter))
                stack.enter_context(layer.register_forward_hook(hooks.leave))
        yield


def _trains(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def _own_views(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x.view_as(x) if _trains(x) else x for x in values)


def _spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    remaining = iter(gradients)
    return tuple(next(remaining) if has else None for has in wanted)


def _gather(gradients: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    if len(gradients) != len(wanted):
        raise RuntimeError(
            f"A backward hook returned {len(gradients)} gradients, but must return {len(wanted)}."
        )
    return [gradient for gradient, has in zip(gradients, wanted, strict=True) if has]


class _Hooks:
    """One rule at a module's outputs, and one at its inputs.

    The second needs the outputs' gradients too. So it returns extra zeros, which the first
    takes as inputs, and gives those gradients to.
    """

    def __init__(self, recorder: Recorder, before: list[Any], after: list[Any]) -> None:
        self._recorder, self._before, self._after = recorder, before, after

    def enter(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return _own_views(args)

    def leave(self, layer: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
        results = _own_views(result if isinstance(result, tuple) else (result,))
        in_args, in_results = list(map(_trains, args)), list(map(_trains, results))
        inputs, outputs = _gather(args, in_args), _gather(results, in_results)
        if not outputs:
            return result
        recorder = self._recorder
        carriers: list[Tensor] = []

        def run_after(at_inputs: Sequence[Tensor], at_outputs: Sequence[Tensor]) -> list[Any]:
            gradients = _spread(at_inputs, in_args)
            for hook in self._after:
                returned = hook(layer, gradients, _spread(at_outputs, in_results))
                gradients = gradients if returned is None else returned
            return _gather(gradients, in_args)

        def run_before(*at_outputs: Tensor) -> list[Any]:
            gradients = _spread(at_outputs, in_results)
            for hook in self._before:
                returned = hook(layer, gradients)
                gradients = gradients if returned is None else returned
            changed = _gather(gradients, in_results)
            if not inputs:
                run_after([], changed)
            return changed * 2 if carriers else changed

        def at_inputs() -> list[Tensor]:
            count = len(inputs)
            values = inputs + [torch.zeros(y.shape, dtype=y.dtype) for y in outputs]
            new = recorder.with_gradient(values, inputs, lambda *g: run_after(g[:count], g[count:]))
            carriers.extend(new[count:])
            return new[:count]

        if inputs and self._after:
            recorder.intercept(inputs, at_inputs)
        recorder.intercept(
            outputs, lambda: recorder.with_gradient(outputs, outputs + carriers, run_before)
        )
        if not isinstance(result, tuple):
            return results[0]
        return results if type(result) is tuple else type(result)(*results)
