"""Hugging Face's own classes, pipelined over four IPUs, against a plain PyTorch loop."""

import copy
import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import poptorch

EXAMPLE = Path(__file__).parents[2] / "examples" / "huggingface" / "finetune_gpt2.py"
SMOLLM2 = EXAMPLE.with_name("finetune_smollm2.py")
WORDS, LENGTH, ACCUMULATION, MICRO_BATCH, STEPS = 40, 8, 9, 2, 8
ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.01}


def bert():
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=LENGTH,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return transformers.BertForMaskedLM(config).train()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=WORDS,
        n_embd=16,
        n_layer=3,
        n_head=2,
        n_positions=LENGTH,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    )
    return transformers.GPT2LMHeadModel(config).train()


def blocks_of(model):
    if isinstance(model, transformers.BertForMaskedLM):
        return model.bert.embeddings, *model.bert.encoder.layer, model.cls
    return model.transformer.wte, *model.transformer.h, model.lm_head


def padded_batch():
    """Counting sequences of different lengths, so that micro-batches have unequal label counts."""
    rows = ACCUMULATION * MICRO_BATCH
    tokens = (torch.randint(WORDS, (rows, 1)) + torch.arange(LENGTH)) % (WORDS - 1) + 1
    mask = (torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (rows, 1))).long()
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}


def eager_losses(model, optimizer, batch):
    optimizer.zero_grad()
    parts = zip(*(tensor.chunk(ACCUMULATION) for tensor in batch.values()), strict=True)
    losses = torch.stack([model(**dict(zip(batch, part, strict=True))).loss for part in parts])
    losses.mean().backward()
    optimizer.step()
    return losses.detach()


@pytest.mark.parametrize("merged", [True, False], ids=["one graph", "stage by stage"])
@pytest.mark.parametrize("make", [bert, gpt2])
def test_a_pipeline_with_tied_embeddings_follows_eager_training(make, merged):
    model = make()
    reference = copy.deepcopy(model)
    for number, (block, ipu) in enumerate(zip(blocks_of(model), (0, 1, 2, 3, 0), strict=True)):
        poptorch.BeginBlock(block, f"block {number}", ipu_id=ipu)
    options = poptorch.Options().outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(ACCUMULATION)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.Tremula.mergeStages(merged)
    optimizer = poptorch.optim.AdamW(model.parameters(), **ADAMW)
    trainer = poptorch.trainingModel(model, options, optimizer)
    eager_optimizer = torch.optim.AdamW(reference.parameters(), **ADAMW)

    batches = [padded_batch() for _ in range(STEPS)]
    curve = torch.stack([trainer(**batch).loss for batch in batches])
    expected = torch.stack([eager_losses(reference, eager_optimizer, batch) for batch in batches])

    assert trainer.summary().stages == (1 if merged else 5)
    assert expected[-1].mean() < expected[0].mean() - 0.2
    torch.testing.assert_close(curve, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, "0")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(folder)


def test_the_example_saves_what_eager_training_gives(tmp_path, capsys):
    reference = gpt2()
    save_with_tokenizer(reference, tmp_path / "start")
    tokens = torch.arange(ACCUMULATION * LENGTH) % WORDS
    (tmp_path / "text").write_text(" ".join(map(str, tokens.tolist())))

    folders = [f"--model={tmp_path / 'start'}", f"--output={tmp_path / 'end'}"]
    settings = ["--steps=3", f"--length={LENGTH}", "--learning-rate=1e-2"]
    runpy.run_path(str(EXAMPLE))["main"]([str(tmp_path / "text"), *folders, *settings])

    batch = dict.fromkeys(("input_ids", "labels"), tokens.view(-1, LENGTH))
    optimizer = torch.optim.AdamW(reference.parameters(), lr=1e-2)
    expected = [eager_losses(reference, optimizer, batch).mean().item() for _ in range(3)]
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert printed == pytest.approx(expected, abs=2e-3)
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "end")
    torch.testing.assert_close(saved(**batch).loss, reference(**batch).loss, rtol=0, atol=1e-3)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=24,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=3,
        num_key_value_heads=1,
        max_position_embeddings=LENGTH,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def test_the_smollm2_example_follows_its_plain_loop(tmp_path, capsys):
    save_with_tokenizer(llama().bfloat16(), tmp_path / "start")
    (tmp_path / "text").write_text(" ".join(str(n % WORDS) for n in range(7 * LENGTH)))
    main, curves = runpy.run_path(str(SMOLLM2))["main"], []
    flags = ["text", "--model=start", "--steps=8", "--batch=2", f"--length={LENGTH}"]
    for more in (["--output=ours"], ["--output=plain", "--eager"]):
        main([*flags, "--learning-rate=1e-2", *more])
        curves.append([float(line.split()[3]) for line in capsys.readouterr().out.splitlines()])

    assert len(curves[0]) == 8 and curves[0][-1] < curves[0][0] - 0.3
    assert curves[0] == pytest.approx(curves[1], abs=1e-3)
    ours, plain = map(transformers.AutoModelForCausalLM.from_pretrained, ("ours", "plain"))
    tokens = torch.arange(LENGTH)[None]
    torch.testing.assert_close(ours(tokens).logits, plain(tokens).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing"], "Cannot read missing"),
        (["--length=1000000"], "Use a longer text"),
        ([f"--length={LENGTH + 1}"], f"takes {LENGTH} tokens at most"),
    ],
)
def test_the_smollm2_example_explains_bad_input(tmp_path, flags, message):
    save_with_tokenizer(llama(), tmp_path / "start")
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(SMOLLM2))["main"](["--model=start", *flags])
