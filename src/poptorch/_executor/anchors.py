"""``anchorTensor``: tensors that a call keeps for the user, under PopART's names.

Inputs, weights, layers' results, gradients and the loss become extra outputs of the Program.
What the update writes is read from the executable after the call.
"""

import contextlib
import difflib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from poptorch import _blocks
from poptorch._errors import create_error, require
from poptorch._executor.host_weights import named_tensors
from poptorch._executor.optimizer_state import DeviceState
from poptorch._executor.plan import output_mode
from poptorch._logging import logger
from poptorch.enums import OutputMode
from poptorch.options import Options
from tremula import capture
from tremula.capture.containers import flatten
from tremula.graph import Key, Spec, value
from tremula.plan import Keep, Output
from tremula.program import LOSS, Program
from tremula.runtime.executable import Executable
from tremula.sdk.state_names import GRADIENT, UPDATED

_LOSS, _SCALE = "loss", "finalLossScale"
_MODE_NAMES = {OutputMode.All: "ALL", OutputMode.EveryN: "EVERYN", OutputMode.Final: "FINAL"}


def _mode(options: Options, name: str, default: bool, mode: Any, period: int) -> Output:
    if default:
        mode, period = options.output_mode, options.output_return_period
    mode = OutputMode(mode)
    logger.debug("Anchoring %s %s/%d", name, _MODE_NAMES.get(mode, mode.name), period)
    if period > options.device_iterations:
        logger.warning(
            "The return period of %s (%d) is longer than a call, so it returns the last "
            "iteration of each.",
            name,
            period,
        )
    return output_mode(mode, min(period, options.device_iterations))


class Anchors:
    def __init__(self, options: Options) -> None:
        self._iterations = options.device_iterations
        self._replicas = options.replication_factor
        self._wanted = {
            short: (long, _mode(options, long, default or mode == OutputMode.Default, mode, period))
            for short, (long, default, mode, period) in options.anchored_tensors.items()
        }
        self.in_use = bool(self._wanted)
        self._long_names = {long for long, _ in self._wanted.values()}
        self._traced_names: list[str] = []
        self._found: dict[str, Tensor] = {}
        self.streamed: list[str] = []
        """The short names of the Program's last outputs."""
        self.values: dict[str, Tensor] = {}

    @property
    def modes(self) -> list[Output]:
        return [self._wanted[short][1] for short in self.streamed]

    @contextlib.contextmanager
    def watching(self, model: Any, inputs: Sequence[Tensor], training: bool) -> Iterator[None]:
        """Meet the tensors as ``forward`` runs."""
        calls: dict[str, int] = {}

        def meet_results(path: str, _: Any, __: Any, results: Any) -> None:
            calls[path] = calls.get(path, 0) + 1
            layer = path.replace(".", "/") + (f"/{calls[path] - 1}" if calls[path] > 1 else "")
            for index, tensor in enumerate(flatten(results)):
                self._meet(f"{layer}:{index}", tensor, training)

        with contextlib.ExitStack() as hooks:
            for path, layer in model.named_modules() if isinstance(model, torch.nn.Module) else ():
                if path and not isinstance(layer, torch.jit.ScriptModule):
                    hook = functools.partial(meet_results, path)
                    hooks.enter_context(layer.register_forward_hook(hook))
            yield
        for index, tensor in enumerate(inputs):
            self._meet(f"input/{index}" if index else "input", tensor, False)
        for name, tensor in named_tensors(model).items():
            self._meet(name, tensor, training)

    def _meet(self, name: str, tensor: Tensor, training: bool) -> None:
        self._traced_names.append(name)
        if name in self._long_names:
            with _blocks.in_any_block():
                self._found[name] = tensor.detach().clone()
        if training and tensor.requires_grad and GRADIENT + name in self._long_names:
            with _blocks.in_any_block():
                self._found[GRADIENT + name] = capture.gradient_of(tensor)

    def outputs(self) -> list[Tensor]:
        """What to return from the capture, after the model's own results."""
        self.streamed = [short for short, (long, _) in self._wanted.items() if long in self._found]
        found, self._found = self._found, {}
        return [found[self._wanted[short][0]] for short in self.streamed]

    def complete(self, program: Program) -> Program:
        """Check the gradients, and add the loss, which is known only once capture has ended."""
        reached = {
            node.args[1]
            for node in program.differentiated
            if node.target is torch.ops.tremula.watch.default
        }
        first = len(program.outputs) - len(self.streamed)
        for index, number in program.gradient_outputs.items():
            if number not in reached:
                name = self._wanted[self.streamed[index - first]][0]
                raise create_error(f"{name} cannot be anchored: the loss does not depend on it.")
        graph = program.graph
        for short, (long, _) in self._wanted.items():
            if long == _LOSS and LOSS in graph.outputs and short not in self.streamed:
                loss = graph.outputs[LOSS]
                extra = {Key("output", len(program.outputs)): loss}
                graph = replace(graph, outputs={**graph.outputs, **extra})
                spec = Spec(tuple(value(loss).shape), value(loss).dtype)
                program = replace(program, graph=graph, outputs=(*program.outputs, spec))
                self.streamed.append(short)
        return program

    def names(self, program: Program, optimizer: DeviceState | None) -> list[str]:
        names = list(self._traced_names)
        if optimizer is not None:
            names += [_LOSS, _SCALE]
            names += [kind + name for kind in (GRADIENT, UPDATED) for name in program.trainable]
            names += [name for tensors in optimizer.read() for name in tensors]
        return names

    def check(self, program: Program, optimizer: DeviceState | None) -> None:
        """Every anchor must be an output by now, or something to read after the call."""
        names = self.names(program, optimizer) if len(self.streamed) < len(self._wanted) else []
        for short, (long, mode) in self._wanted.items():
            if short in self.streamed:
                continue
            if long not in names:
                close = difflib.get_close_matches(long, names, 1)
                raise create_error(
                    f"There is no tensor named {long} to anchor. "
                    + (f"Did you mean {close[0]}? " if close else "")
                    + "getTensorNames() lists them, once the model has compiled without anchors."
                )
            if mode.keep is not Keep.FINAL and self._iterations > 1:
                raise create_error(
                    f"{long} is read once, after a call's last update. Anchor it with "
                    "poptorch.OutputMode.Final, or use deviceIterations(1)."
                )

    def keep(
        self,
        streamed: Sequence[Tensor],
        executable: Executable,
        optimizer: DeviceState | None,
        loss_scale: float,
    ) -> None:
        """Take one call's values. ``loss_scale`` is the one that the call began with."""
        self.values = dict(zip(self.streamed, streamed, strict=True))
        state: Mapping[str, Tensor] = {}
        for short, (long, _) in self._wanted.items():
            if short in self.streamed or optimizer is None:
                continue
            if long == _SCALE:
                tensor = torch.tensor(loss_scale)
            elif long.startswith(UPDATED):
                (tensor,) = executable.read_state([long.removeprefix(UPDATED)]).values()
            else:
                state = state or {name: x for part in optimizer.read() for name, x in part.items()}
                tensor = state[long]
            copies = [torch.atleast_1d(tensor)] * self._replicas
            self.values[short] = torch.cat(copies) if self._replicas > 1 else tensor

    def get(self, short_name: str) -> Tensor:
        require(
            short_name in self.values,
            f"No tensor with name {short_name} found. Pass the first argument of "
            "Options.anchorTensor(), after the model has run.",
        )
        return self.values[short_name]
