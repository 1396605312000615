"""Small models that each stress something. ``forward`` returns the loss last."""

import torch
import torch.nn.functional as F
from torch import nn

import poptorch


class Classifier(nn.Module):
    def __init__(self, *layers, shape=(6,)):
        super().__init__()
        self.layers, self.shape = nn.Sequential(*layers), shape

    def data(self, count):
        return torch.randn(count, *self.shape), torch.randint(4, (count,))

    def forward(self, x, labels):
        scores = self.layers(x)
        return scores, F.cross_entropy(scores, labels)


def mlp():
    return Classifier(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))


def convolutional(norm):
    return Classifier(
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), norm, nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4)),
        shape=(2, 4, 4),
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 4, batch_first=True)
        self.rnn = nn.RNN(4, 4, batch_first=True)

    def forward(self, x):
        return self.rnn(self.gru(self.lstm(x)[0])[0])[0][:, -1]


class MaskedLanguageModel(nn.Module):
    """Attention, tied weights, and a loss whose divisor differs between micro-batches."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(8, 7, bias=False)
        self.head.weight = self.embedding.weight

    def data(self, count):
        tokens, labels = torch.randint(7, (2, count, 4))
        tokens[:, 0] = 1
        labels[:, 1:].masked_fill_(torch.rand(count, 3) < 0.6, -100)
        return tokens, labels

    def forward(self, tokens, labels):
        hidden = self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0)
        return (F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten()),)


class Tracking(nn.Module):
    """Buffers that the forward pass changes, and reads only if ``feedback``."""

    def __init__(self, feedback):
        super().__init__()
        self.feedback = feedback
        self.register_buffer("average", torch.ones(8))
        self.register_buffer("last", torch.zeros(8))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        with torch.no_grad():
            self.average.mul_(0.75).add_(x.mean(0), alpha=0.25)
            self.last.copy_(x[0])
            self.calls += 1
        return x - self.average if self.feedback else x


class _ClippedRound(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x, scale)
        return x.tanh() * scale

    @staticmethod
    def backward(context, gradient):
        x, scale = context.saved_tensors
        return gradient * scale * (x.abs() < 1), (gradient * x).sum(0)


class OwnGradients(nn.Module):
    """Every way in which a model can overrule differentiation."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        with torch.no_grad():
            fixed = x.exp()
        y = _ClippedRound.apply(x, self.scale) + 0.1 * fixed * x.detach() + x.data * x
        z = y * 2
        z.data.clamp_(-1, 1)
        z.register_hook(lambda gradient: gradient.flip(0) * 3)
        return z


def _around(layer):
    return Classifier(nn.Linear(6, 8), layer, nn.Linear(8, 4))


MODELS = {
    "batch-norm": lambda: convolutional(nn.BatchNorm2d(4)),
    "group-norm": lambda: convolutional(nn.GroupNorm(2, 4)),
    "recurrent": lambda: Classifier(Recurrent(), shape=(2, 3)),
    "masked-loss": MaskedLanguageModel,
    "tracking-buffers": lambda: _around(Tracking(feedback=False)),
    "feedback-buffer": lambda: _around(Tracking(feedback=True)),
    "own-gradients": lambda: _around(OwnGradients()),
}


class Staged(nn.Module):
    """Residual layers in blocks, with a skip over all of them and a weight used at both ends."""

    def __init__(self, stages, checkpoints=False, norm=False, serial=None, width=6, dropout=0.0):
        super().__init__()
        self.stages, self.checkpoints, self.serial = stages, checkpoints, serial
        self.shared = nn.Parameter(torch.randn(width, width) / width)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, width + 1, bias=not norm),  # Its gradient would be noise.
                nn.BatchNorm1d(width + 1) if norm else nn.Identity(),
                nn.Tanh(),
                nn.Dropout(dropout),
                nn.Linear(width + 1, width),
            )
            for _ in range(4)
        )

    def data(self, count):
        return torch.randn(count, len(self.shared)), torch.randint(4, (count,))

    def forward(self, x, labels):
        poptorch.Block.start("0", ipu_id=0)
        first = x = x @ self.shared
        for index, layer in enumerate(self.layers):
            stage = index * self.stages // len(self.layers)
            poptorch.Block.start(str(stage), ipu_id=stage)
            x = x + layer(x)
            if self.checkpoints:
                x = poptorch.recomputationCheckpoint(x)
        if self.serial:
            scores = poptorch.serializedMatMul(x + first, self.shared.t(), self.serial, 2)
        else:
            scores = (x + first) @ self.shared.t()
        return first, F.cross_entropy(scores, labels)
