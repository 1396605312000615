"""Graphcore's PopXL BERT, unedited, beside the same model in eager PyTorch.

    tremula run -m benchmarks.popxl_bert EXAMPLES

EXAMPLES is a clone of graphcore/examples. popxl_addons and the application's other imports must be
installed. Both sides fine-tune on random SQuAD batches, in float32, with dropout and AdamW, and
take turns. The application recomputes each layer in the backward pass, and PyTorch does not.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import popxl
from benchmarks.output import spread, table

_REPLICAS = 2
"""The fewest that the application accepts."""


def _configuration(args: argparse.Namespace) -> Any:
    config = importlib.import_module("config").BertConfig()
    model, execution = config.model, config.execution
    model.layers, model.sequence_length, model.dtype = args.layers, args.tokens, popxl.float32
    model.hidden_size, model.attention.heads, model.dropout_prob = 768, 12, 0.1
    execution.micro_batch_size, execution.data_parallel = args.micro_batch, _REPLICAS
    config.training.global_batch_size = args.batch
    return config


def _application(config: Any) -> Callable[[], object]:
    session = importlib.import_module("squad_training").squad_training_phased(config).__enter__()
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


def _eager(config: Any) -> Callable[[], object]:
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


def _seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    if not np.isfinite(float(step())):
        raise SystemExit("The loss is not finite.")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("tremula run -m benchmarks.popxl_bert", description=__doc__)
    parser.add_argument("examples", type=Path)
    for name, default in {"layers": 12, "tokens": 128, "micro-batch": 2, "batch": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="(%(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each (%(default)s)")
    args = parser.parse_args()
    if not (folder := args.examples / "nlp/bert/popxl").is_dir():
        parser.error(f"{args.examples} has no nlp/bert/popxl")
    sys.path.insert(0, str(folder))

    config = _configuration(args)
    sides = {"Tremula, PopXL": _application(config), "PyTorch, eager": _eager(config)}
    rounds = [[*map(_seconds, sides.values())] for _ in range(1 + args.rounds)][1:]
    rows = [
        (name, f"{statistics.median(seconds):.2f}", spread(seconds))
        for name, seconds in zip(sides, zip(*rounds, strict=True), strict=True)
    ]
    title = f"BERT of {args.layers} layers, {args.tokens} tokens, batch {args.batch}"
    print(table(title, ("Side", "Seconds a step", "Spread"), rows))


if __name__ == "__main__":
    main()
