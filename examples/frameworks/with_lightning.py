"""Lightning's Trainer, with one callback added."""

import common
import lightning
import torch

from tremula.frameworks.lightning import Compile


class LanguageModel(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def train(model: torch.nn.Module, data: list, compiled: bool = True) -> None:
    trainer = lightning.Trainer(
        max_epochs=1,
        callbacks=[Compile()] if compiled else [],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(model), torch.utils.data.DataLoader(data, common.BATCH))


if __name__ == "__main__":
    train(common.model(), common.data())
