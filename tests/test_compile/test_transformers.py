"""Library code reads and stores far more than a hand-written model does."""

import pytest
import torch

from tests.test_compile.plain import both_ways, everything, plain, strict

transformers = pytest.importorskip("transformers")

from tests.test_poptorch.architectures import CASES, TEXT  # noqa: E402


def llama():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))
    tokens = torch.randint(3, 30, (2, 6))
    return model, {"input_ids": tokens, "labels": tokens}


MODELS = {"llama": llama} | CASES


@pytest.mark.parametrize("name", MODELS)
def test_training_needs_one_executable(name, executables):
    def script(compile):
        model, inputs = MODELS[name]()
        optimizer = torch.optim.AdamW(model.train().parameters(), eps=1e-2)
        if compile is plain:
            step = plain(lambda **inputs: model(**inputs).loss, optimizer)
            return [step(**inputs) for _ in range(3)], everything(model, optimizer)
        step = compile(model, optimizer)
        return [step(**inputs).loss for _ in range(3)], everything(model, optimizer)

    both_ways(script)
    assert len(executables) == 1


def test_inference_returns_the_cache():
    model, inputs = llama()
    run = strict(model.eval())
    for tokens in (inputs["input_ids"], inputs["input_ids"].flip(1)):
        actual, expected = run(tokens), model(tokens)
        assert type(actual) is type(expected)
        keys = [result.past_key_values.layers[0].keys for result in (actual, expected)]
        torch.testing.assert_close((actual.logits, keys[0]), (expected["logits"], keys[1]))
