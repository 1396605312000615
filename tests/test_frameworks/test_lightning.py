"""Lightning gives the results of its own eager run."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

import tremula
from tests.test_frameworks.support import CLOSE
from tremula.frameworks.lightning import Compile

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8, False), nn.BatchNorm1d(8), nn.Linear(8, 3))
        self.accuracy = MulticlassAccuracy(3)
        self.scores = torchmetrics.MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3)])

    def training_step(self, batch, batch_idx):
        scores = self.net(batch[0])
        loss = F.cross_entropy(scores, batch[1]) * (1 + self.current_epoch)
        self.log("loss", loss, on_epoch=True)
        self.log_dict({"accuracy": self.accuracy(scores, batch[1]), "index": float(len(scores))})
        self.log("running", self.accuracy, on_step=False, on_epoch=True)
        return {"loss": loss, "largest": scores.detach().max()}

    def validation_step(self, batch, batch_idx):
        self.scores.update(self.net(batch[0]), batch[1])
        self.log_dict(self.scores)
        self.log("validation", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class History(lightning.Callback):
    def __init__(self):
        self.lines = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.lines.append(copy.deepcopy({**trainer.callback_metrics, **(outputs or {})}))

    def on_train_end(self, trainer, module):
        self.on_train_batch_end(trainer, module, {})


def fit(folder, callbacks, kind=Classifier, resume=None, **settings):
    module, history = kind(), History()
    data = torch.utils.data.TensorDataset(torch.randn(18, 4), torch.randint(3, (18,)))
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[*callbacks, history, saving],
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
        **settings,
    )
    trainer.fit(module, *[torch.utils.data.DataLoader(data, 4)] * 2, ckpt_path=resume)
    assert "training_step" not in vars(module)
    return module.state_dict(), history.lines


def test_training_logging_validating_and_resuming(tmp_path):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    expected = fit(tmp_path / "stock", [], **settings)
    actual = fit(tmp_path / "ours", [Compile(strict=True)], **settings)
    torch.testing.assert_close(actual, expected, **CLOSE)
    earlier = tmp_path / "stock" / "epoch=0.ckpt"
    weights, _ = fit(tmp_path / "again", [Compile(strict=True)], resume=earlier, **settings)
    torch.testing.assert_close(weights, expected[0], **CLOSE)


class UsingAMetric(Classifier):
    def training_step(self, batch, batch_idx):
        scores = self.net(batch[0])
        return F.cross_entropy(scores, batch[1]) * (2 - self.accuracy(scores, batch[1]))


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) if batch_idx != 1 else None


class Manual(Classifier):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx)["loss"])
        self.optimizers().step()


@pytest.mark.parametrize("kind", [UsingAMetric, Skipping, Manual])
def test_what_cannot_be_compiled_runs_eagerly(tmp_path, kind):
    expected = fit(tmp_path / "stock", [], kind)
    with pytest.warns(tremula.EagerWarning):
        actual = fit(tmp_path / "ours", [Compile()], kind)
    torch.testing.assert_close(actual, expected, **CLOSE)
