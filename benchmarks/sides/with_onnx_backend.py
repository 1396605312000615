"""Tremula, through ONNX's backend interface."""

from collections.abc import Callable

from benchmarks.sides.onnx_files import model_and_inputs
from benchmarks.sides.side import Side, output_result
from benchmarks.workload import Workload
from tremula.onnx import backend


def prepare(workload: Workload, device: str) -> Callable[[], Side]:
    model, inputs = model_and_inputs(workload)

    def start() -> Side:
        prepared = backend.prepare(model, device)
        prepared.build(inputs)
        return Side(lambda: prepared.run(inputs)[0], output_result, lambda: len(model))

    return start
