"""Fine-tune SmolLM2-135M, or another Hugging Face causal language model, on real text."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

import poptorch

Step = Callable[[Tensor], Tensor]


class Loss(torch.nn.Module):
    """Returns only the loss, so that the logits need never be stored."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


def with_tremula(model: torch.nn.Module, rate: float) -> Step:
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=rate)
    return poptorch.trainingModel(Loss(model), poptorch.Options(), optimizer)


def with_eager_pytorch(model: torch.nn.Module, rate: float) -> Step:
    optimizer, loss_of = torch.optim.AdamW(model.parameters(), lr=rate, fused=True), Loss(model)

    def step(tokens: Tensor) -> Tensor:
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def batches(tokens: Sequence[int], size: int, length: int) -> Iterator[Tensor]:
    """Shuffled sequences, epoch after epoch, in the same order in every run."""
    if len(tokens) < size * length:
        raise SystemExit(
            f"A step takes {size * length} tokens, and the text has {len(tokens)}. "
            "Use a longer text, or a smaller --length or --batch."
        )
    sequences = list(torch.tensor(tokens).unfold(0, length, length))
    loader = torch.utils.data.DataLoader(
        sequences, size, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(0)
    )
    return itertools.chain.from_iterable(itertools.repeat(loader))


def read(file: Path | None) -> str:
    if file is None:  # The language reference that `help()` shows: about 100,000 tokens.
        return "\n\n".join(dict.fromkeys(topics.values()))
    try:
        return file.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {file}: {error}") from None


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", type=Path, nargs="?", help="a UTF-8 file; by default, Python's own documentation"
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or folder"
    )
    parser.add_argument("--output", type=Path, help="save the result in this folder")
    parser.add_argument("--eager", action="store_true", help="use a plain PyTorch loop instead")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=1, help="sequences in each step")
    parser.add_argument("--length", type=int, default=512, help="tokens in each sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    given = parser.parse_args(words)
    if given.output and given.output.exists():
        parser.error(f"{given.output} exists. Remove it, or choose another --output")
    if min(given.steps, given.batch) < 1 or given.length < 2:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    return given


def main(words: Sequence[str] | None = None) -> None:
    given = parse(words)
    text = read(given.text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    stream = batches(tokenizer(text, verbose=False).input_ids, given.batch, given.length)
    # The published weights are bfloat16, in which small updates would be rounded away.
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    if given.length > getattr(model.config, "max_position_embeddings", given.length):
        raise SystemExit(f"The model takes {model.config.max_position_embeddings} tokens at most.")

    start = time.perf_counter()
    train = with_eager_pytorch if given.eager else with_tremula
    step = train(model.train(), given.learning_rate)
    for number, tokens in enumerate(itertools.islice(stream, given.steps), 1):
        loss = step(tokens).item()
        print(f"step {number}: loss {loss:.4f} at {time.perf_counter() - start:.1f} s", flush=True)

    if given.output:
        if not given.eager:
            step.destroy()  # Leaves the trained weights in `model`.
        model.save_pretrained(given.output)
        tokenizer.save_pretrained(given.output)


if __name__ == "__main__":
    main()
