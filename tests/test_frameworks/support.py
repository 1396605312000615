import torch
import transformers

from tests.test_poptorch.architectures import TEXT

CLOSE = {"rtol": 1e-3, "atol": 2e-5}


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, use_cache=False))


def sequences(count):
    """Some labels are ignored, so micro-batches weigh differently."""
    ids = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row.masked_fill(row < 8, -100)} for row in ids]
