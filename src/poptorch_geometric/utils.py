"""Helpers for moving a graph network to static shapes, and for checking that it still learns."""

import copy
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

import poptorch


def set_aggregation_dim_size(model: nn.Module, dim_size: int) -> None:
    """Tell every layer how many nodes it aggregates into, which it would read off the data."""

    def with_size(_: nn.Module, inputs: tuple[dict[str, Any]]) -> dict[str, Any]:
        return {**inputs[-1], "dim_size": dim_size}

    for layer in model.modules():
        if isinstance(layer, MessagePassing):
            layer.register_aggregate_forward_pre_hook(with_size)


class TrainingStepper:
    """Trains two copies of a model that returns ``(output, loss)``, and checks that they agree.

    One runs eagerly (``cpu``), and the other compiled (``ipu``).
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.001,
        optimizer: Callable[..., torch.optim.Optimizer] = poptorch.optim.Adam,
        options: poptorch.Options | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        enable_fp_exception: bool = True,
        equal_nan: bool = False,
    ) -> None:
        self.lr, self.rtol, self.atol, self.equal_nan = lr, rtol, atol, equal_nan
        self.options = poptorch.Options() if options is None else options
        if enable_fp_exception:
            self.options.Precision.enableFloatingPointExceptions(True)
        self.cpu_model, self.ipu_model = copy.deepcopy(model.train()), copy.deepcopy(model)
        self.training_model: Any = None
        if list(model.parameters()):
            self.optimizer = optimizer(self.cpu_model.parameters(), lr=lr)
            compiled = optimizer(self.ipu_model.parameters(), lr=lr)
            self.training_model = poptorch.trainingModel(self.ipu_model, self.options, compiled)
        self.inference_model = poptorch.inferenceModel(self.ipu_model, self.options)

    def cpu_step(self, batch: Sequence[Any]) -> tuple[Tensor, Tensor]:
        self.optimizer.zero_grad()
        output, loss = self.cpu_model(*batch)
        loss.backward()
        self.optimizer.step()
        return output, loss

    def ipu_step(self, batch: Sequence[Any], copy_weights: bool = True) -> tuple[Tensor, Tensor]:
        output, loss = self.training_model(*batch)
        if copy_weights:
            self.training_model.copyWeightsToHost()
        return output, loss

    def run(
        self, num_steps: int, batch: Sequence[Any], padded: Sequence[Any] | None = None
    ) -> None:
        """The compiled copy trains on ``padded``, if given, and its extra rows are not compared."""
        if self.training_model is None:
            raise AssertionError("The model has no parameters to train. Use run_inference().")
        self.cpu_model.train()
        for _ in range(num_steps):
            expected, expected_loss = self.cpu_step(batch)
            found, loss = self.ipu_step(batch if padded is None else padded)
            if padded is not None:
                found, expected = found[: len(expected)], expected[: len(found)]
            self.assert_close(found, expected, "Output")
            self.assert_close(loss.float().reshape(()), expected_loss.float().reshape(()), "loss")
            self.check_parameters()

    def run_inference(self, batch: Sequence[Any]) -> None:
        with torch.no_grad():
            expected = self.cpu_model.eval()(*batch)
        found, _ = self.inference_model(*batch)
        self.assert_close(found, expected, "inference")

    def check_parameters(self) -> None:
        pairs = zip(self.cpu_model.named_parameters(), self.ipu_model.parameters(), strict=True)
        for (name, expected), found in pairs:
            self.assert_close(found, expected, name)

    def assert_close(self, actual: Any, expected: Any, id: str) -> None:
        torch.testing.assert_close(
            actual,
            expected,
            rtol=self.rtol,
            atol=self.atol,
            equal_nan=self.equal_nan,
            msg=lambda difference: f"{id} was not equal:\n\n{difference}\n",
        )

    def benchmark(
        self, num_steps: int, batch: Sequence[Any], devices: Collection[str] = "ipu"
    ) -> dict[str, float]:
        """The seconds that ``num_steps`` take after a first, as ``ipu_time`` and ``cpu_time``."""
        if "gpu" in devices:
            raise NotImplementedError("Time `ipu`, which runs on the GPU if there is one.")
        steps = {"ipu": lambda: self.ipu_step(batch, False), "cpu": lambda: self.cpu_step(batch)}
        times = {}
        for name, step in ((name, step) for name, step in steps.items() if name in devices):
            step()
            start = time.perf_counter()
            for _ in range(num_steps):
                step()
            times[f"{name}_time"] = time.perf_counter() - start
        return times
