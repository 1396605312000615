"""Hugging Face's Trainer, with one line added."""

import tempfile

import common
import transformers

from tremula.frameworks import huggingface


def train(model: transformers.PreTrainedModel, data: list, compiled: bool = True) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=common.BATCH,
            num_train_epochs=1,
            learning_rate=1e-3,
            logging_steps=10,
            save_strategy="no",
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        if compiled:
            huggingface.compile(trainer)
        trainer.train()


if __name__ == "__main__":
    train(common.model(), common.data())
