"""Trainer and Accelerate give the results of their own runs, and never fall back to eager."""

from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

import tremula.frameworks.accelerate
from tests.test_frameworks.support import CLOSE, llama, sequences
from tremula._compile.recording import Attempt
from tremula.frameworks import huggingface


class Penalised(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def train(folder, compiled, make=llama, kind=transformers.Trainer, resume=None, **settings):
    arguments = transformers.TrainingArguments(
        folder,
        **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 2),
        **dict.fromkeys(("eval_steps", "save_steps"), 2),
        **dict.fromkeys(("use_cpu", "disable_tqdm"), True),
        eval_strategy="steps",
        logging_steps=1,
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        max_grad_norm=0.05,
        **settings,
    )
    trainer = kind(
        make(),
        arguments,
        train_dataset=sequences(11),
        eval_dataset=sequences(4),
        compute_metrics=lambda results: {"score": float(abs(results.predictions).mean())},
    )
    if compiled:
        huggingface.compile(trainer, strict=True)
    trainer.train(resume_from_checkpoint=resume)
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_score")
    logs = [{n: line[n] for n in names if n in line} for line in trainer.state.log_history]
    return trainer.model.state_dict(), logs


@pytest.mark.parametrize(
    "settings",
    [
        {"label_smoothing_factor": 0.1},
        {"make": lora, "gradient_checkpointing": True},
        {"kind": Penalised},
    ],
    ids=["smoothing", "lora", "subclass"],
)
def test_trainer(tmp_path, settings):
    expected = train(tmp_path / "stock", False, **settings)
    torch.testing.assert_close(train(tmp_path / "ours", True, **settings), expected, **CLOSE)


def test_trainer_resumes_in_both_directions(tmp_path):
    expected = train(tmp_path / "0", False)
    for run, (compiled, step) in enumerate([(True, 2), (False, 4)], 1):
        earlier = str(tmp_path / str(run - 1) / f"checkpoint-{step}")
        resumed = train(tmp_path / str(run), compiled, resume=earlier)
        torch.testing.assert_close(resumed, expected, **CLOSE)


def test_logging_and_saving_cause_no_new_capture(tmp_path):
    with mock.patch.object(Attempt, "run", autospec=True, side_effect=Attempt.run) as captures:
        train(tmp_path, True)
    # Two shapes and evaluation. The first save sets config.dtype, which two of them meet again.
    assert captures.call_count == 5


def test_only_a_trainer_is_accepted():
    with pytest.raises(TypeError, match="Trainer"):
        huggingface.compile(llama())


def compute_loss(model, batch):
    return model(**batch).loss


def test_accelerate(tmp_path):
    def run(loss_fn, resume):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = lora()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        loader = torch.utils.data.DataLoader(sequences(9), 2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if resume:
            accelerator.load_state(tmp_path)
        for _ in range(1 if resume else 2):
            accelerator.save_state(tmp_path)
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss_fn(model, batch))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.01)
                    optimizer.step()
                    optimizer.zero_grad()
        with torch.no_grad():
            return model.state_dict(), loss_fn(model.eval(), batch)

    expected = run(compute_loss, resume=False)
    compiled = tremula.frameworks.accelerate.compile(compute_loss, strict=True)
    torch.testing.assert_close(run(compiled, resume=True), expected, **CLOSE)


def test_data_parallel_wrappers_see_the_gradients(tmp_path):
    def gradients(loss_fn):
        model = DistributedDataParallel(llama())

        def doubled(_, bucket):
            future = torch.futures.Future()
            future.set_result(bucket.buffer() * 2)
            return future

        model.register_comm_hook(None, doubled)
        first, second = torch.utils.data.DataLoader(sequences(4), 2)
        with model.no_sync():
            loss_fn(model, first).backward()
        loss_fn(model, second).backward()
        return [weight.grad for weight in model.parameters()]

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        compiled = tremula.frameworks.accelerate.compile(compute_loss, strict=True)
        torch.testing.assert_close(gradients(compiled), gradients(compute_loss), **CLOSE)
    finally:
        torch.distributed.destroy_process_group()
