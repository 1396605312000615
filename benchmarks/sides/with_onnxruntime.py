"""ONNX Runtime, with all its graph optimisations."""

from collections.abc import Callable

import onnxruntime
import torch

from benchmarks.sides.onnx_files import model_and_inputs
from benchmarks.sides.side import Side, output_result
from benchmarks.workload import Workload


def prepare(workload: Workload, device: str) -> Callable[[], Side]:
    model, inputs = model_and_inputs(workload)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError(
            f"This ONNX Runtime has no {provider}. Run `pip uninstall onnxruntime`, and then "
            "`pip install onnxruntime-gpu`: the two cannot be installed together."
        )
    settings = {"use_tf32": "0"} if device == "cuda" else {}  # As on the other sides.

    def start() -> Side:
        session = onnxruntime.InferenceSession(model, options, [(provider, settings)])
        return Side(lambda: session.run(None, inputs)[0], output_result, lambda: len(model))

    return start
