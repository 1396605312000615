"""Teach a published sentence encoder to find a NumPy function from its description."""

import inspect
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import tremula.onnx

source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
functions = [(name, f) for name, f in inspect.getmembers(np, callable) if f.__doc__]
pairs = np.array([(name, inspect.getdoc(f).replace(name, "")) for name, f in functions])
training, held_out = np.split(np.random.default_rng(0).permutation(pairs), [-100])


def similarities(encode: Callable[..., torch.Tensor], pairs: np.ndarray) -> torch.Tensor:
    texts = (tokenizer(list(x), padding=True, truncation=True, max_length=48) for x in pairs.T)
    batches = [text.convert_to_tensors("pt") for text in texts]
    names, descriptions = ((encode(**x) * x.attention_mask[..., None]).sum(1) for x in batches)
    return F.normalize(descriptions) @ F.normalize(names).T


model = tremula.onnx.load(source)  # A torch.nn.Module.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for batch in np.array_split(training, 12):
    loss = F.cross_entropy(20 * similarities(model, batch), torch.arange(len(batch)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
tremula.onnx.save(model, "tuned.onnx")


def serve(session: onnxruntime.InferenceSession, **inputs: torch.Tensor) -> torch.Tensor:
    return torch.tensor(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


for name, path in (("Before", source), ("After", "tuned.onnx")):
    scores = similarities(partial(serve, onnxruntime.InferenceSession(path)), held_out)
    found = (scores.argmax(1) == torch.arange(len(held_out))).sum()
    print(f"{name}: ONNX Runtime finds {found} of {len(held_out)} functions")
