"""Fine-tune a Hugging Face GPT-2 on a text file, pipelined over four IPUs."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

import poptorch

IPUS = 4
ACCUMULATION = 9
"""The output layer returns to IPU 0 as a fifth stage, and N stages need 2N - 1 micro-batches."""


class PipelinedGPT2(torch.nn.Module):
    """Returns only the loss, so that the logits stay on the device."""

    def __init__(self, model: transformers.GPT2LMHeadModel) -> None:
        super().__init__()
        self.model = model
        layers = model.transformer.h
        poptorch.BeginBlock(model.transformer.wte, "embedding", ipu_id=0)
        for ipu in range(1, IPUS):
            first = (ipu - 1) * len(layers) // (IPUS - 1)
            poptorch.BeginBlock(layers[first], f"layers {ipu}", ipu_id=ipu)
        # The output layer shares its weight with the embedding, so they share an IPU.
        poptorch.BeginBlock(model.lm_head, "output", ipu_id=0)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file to learn from")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", type=Path, default="finetuned", help="a folder for the result")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=128, help="tokens in each sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    given = parser.parse_args(words)
    if not given.text.is_file():
        parser.error(f"there is no file {given.text}")
    if given.output.exists():
        parser.error(f"{given.output} exists. Remove it, or choose another --output")
    if given.steps < 1 or given.length < 2:
        parser.error("--steps must be at least 1, and --length at least 2")
    return given


def main(words: Sequence[str] | None = None) -> None:
    given = parse(words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    model = transformers.GPT2LMHeadModel.from_pretrained(given.model).train()
    if model.config.n_layer < IPUS - 1 or given.length > model.config.n_positions:
        raise SystemExit(f"The model needs {IPUS - 1} layers, and {given.length} positions.")
    tokens = tokenizer(given.text.read_text("utf-8"), verbose=False).input_ids
    if len(tokens) < ACCUMULATION * given.length:
        raise SystemExit(
            f"A step takes {ACCUMULATION * given.length} tokens, and the text has {len(tokens)}. "
            "Use a longer text, or a smaller --length."
        )
    sequences = torch.tensor(tokens).unfold(0, given.length, given.length)

    options = poptorch.Options().outputMode(poptorch.OutputMode.All).randomSeed(0)
    options.Training.gradientAccumulation(ACCUMULATION)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    loader = poptorch.DataLoader(options, list(sequences), batch_size=1, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=given.learning_rate)
    trainer = poptorch.trainingModel(PipelinedGPT2(model), options, optimizer)

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in enumerate(itertools.islice(batches, given.steps), 1):
        print(f"step {step}: loss {trainer(batch).mean():.3f}", flush=True)

    trainer.destroy()  # Leaves the trained weights in `model`.
    model.save_pretrained(given.output)
    tokenizer.save_pretrained(given.output)


if __name__ == "__main__":
    main()
