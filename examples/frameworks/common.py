"""A small Llama, and text for it to learn one byte at a time."""

from pydoc_data.topics import topics

import torch
import transformers

BATCH, LENGTH = 4, 128


def model(width: int = 256, layers: int = 4) -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def data(steps: int = 50) -> list[dict[str, torch.Tensor]]:
    """Python's language reference, from its start."""
    text = "".join(topics.values()).encode()[: steps * BATCH * LENGTH]
    rows = torch.tensor(list(text)).view(-1, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]
