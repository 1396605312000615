"""Graphcore's PopXL BERT, unedited, beside the same model in eager PyTorch.

popxl_addons and the application's other imports must be installed. Both sides fine-tune on random
SQuAD batches, in float32, with dropout and AdamW, and take turns. The application recomputes each
layer in the backward pass, and PyTorch does not.
"""

import importlib
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import output, processes
from benchmarks.profile import seconds_of
from tremula import compat

FOLDER = "nlp/bert/popxl"
"""In a clone of graphcore/examples."""
_LAYERS, _TOKENS, _BATCH, _MICRO_BATCH = 4, 128, 8, 2
_REPLICAS = 2
"""The fewest that the application accepts."""


def _configuration(layers: int) -> Any:
    import popxl

    config = importlib.import_module("config").BertConfig()
    model, execution = config.model, config.execution
    model.layers, model.sequence_length, model.dtype = layers, _TOKENS, popxl.float32
    model.hidden_size, model.attention.heads, model.dropout_prob = 768, 12, 0.1
    execution.micro_batch_size, execution.data_parallel = _MICRO_BATCH, _REPLICAS
    config.training.global_batch_size = _BATCH
    return config


def _truncated_normal(low: float, high: float, loc: float, scale: float, size: Any) -> np.ndarray:
    """SciPy takes minutes over the initial weights, which matter to no timing."""
    return torch.randn(size).clamp(low, high).numpy() * scale + loc


def _application(config: Any) -> Callable[[], Any]:
    with mock.patch("scipy.stats.truncnorm.rvs", _truncated_normal):
        session = importlib.import_module("squad_training").squad_training_phased(config)
    session.__enter__()
    random, streams = np.random.default_rng(0), session.inputs
    limits = {
        streams.words: (0, config.model.embedding.vocab_size),
        streams.token_type: (0, 2),
        streams.labels: (0, config.model.sequence_length),
        streams.mask: (1, 2),
    }
    inputs = {streams.lr: np.full(session._full_input_shape(()), 1e-5, np.float32)}
    for stream, (low, high) in limits.items():
        shape = session._full_input_shape(stream.shape)
        inputs[stream] = random.integers(low, high, shape).astype(stream.dtype.as_numpy())
    return lambda: session.run(inputs)[session.outputs.loss].mean()


def _eager(config: Any) -> Callable[[], Any]:
    import transformers

    sizes, rows = config.model, config.execution.micro_batch_size * _REPLICAS
    model = transformers.BertForQuestionAnswering(
        transformers.BertConfig(
            vocab_size=sizes.embedding.vocab_size, num_hidden_layers=sizes.layers
        )
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    shape = config.gradient_accumulation, rows, sizes.sequence_length
    words, labels = (
        torch.randint(model.config.vocab_size, shape),
        torch.randint(shape[2], shape[:2]),
    )

    def step() -> object:
        for x, y in zip(words, labels, strict=True):
            loss = model(x, torch.ones_like(x), start_positions=y, end_positions=y).loss
            (loss / len(words)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


class Job:
    def run(self, application: Path, rounds: int) -> list[list[float]]:
        """The seconds of the application's steps, and of PyTorch's, without the first."""
        sys.path.insert(0, str(application))
        config = _configuration(_LAYERS)
        steps = _application(config), _eager(config)
        if not all(np.isfinite(float(step())) for step in steps):
            raise ArithmeticError("The loss is not finite.")
        turns = [[*map(seconds_of, steps)] for _ in range(rounds)]
        return [*map(list, zip(*turns, strict=True))]


def study(folder: Path, rounds: int, examples: Path) -> str:
    environment = processes.cache_environment(folder) | compat.variables(os.environ)
    with processes.Remote(environment | {"TREMULA_BACKEND": "direct"}, Job) as job:
        times = job.ask("run", examples / FOLDER, rounds)
    medians = [*map(statistics.median, times)]
    rows = [
        (side, output.milliseconds(median), output.spread(seconds), f"{medians[1] / median:.2f}x")
        for side, median, seconds in zip(("Tremula", "eager"), medians, times, strict=True)
    ]
    title = f"PopXL: BERT of {_LAYERS} layers, {_TOKENS} tokens, batch {_BATCH}"
    return output.table(title, ("side", "ms a step", "spread", "speed-up"), rows)
