"""A workload as an ONNX model, the way that an exporter writes it."""

import io
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.workload import Workload


def model_and_inputs(workload: Workload) -> tuple[bytes, dict[str, np.ndarray]]:
    x, labels = workload.data()
    if workload.family == "minilm":
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        ids = x.numpy()
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return Path(path).read_bytes(), inputs
    inputs = {"x": x, "labels": labels} if workload.optimizer else {"x": x}
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            workload.model(),
            tuple(data[: workload.micro_batch] for data in inputs.values()),
            file,
            input_names=list(inputs),
            output_names=["y"],
            opset_version=17,
            do_constant_folding=not workload.optimizer,  # Weights keep their names.
            training=torch.onnx.TrainingMode.PRESERVE,
            dynamo=False,
        )
    return file.getvalue(), {name: data.numpy() for name, data in inputs.items()}
