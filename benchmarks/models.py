"""The models, in plain PyTorch. ``forward(x, labels)`` returns the loss."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        scores = self.network(x)
        return scores if labels is None else F.cross_entropy(scores.float(), labels)


def mlp(*widths: int) -> Classifier:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return Classifier(nn.Sequential(*layers[:-1]))


def resnet18(group_norm: bool, classes: int = 10) -> Classifier:
    import torchvision

    norm = functools.partial(nn.GroupNorm, 32) if group_norm else nn.BatchNorm2d
    return Classifier(torchvision.models.resnet18(num_classes=classes, norm_layer=norm))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        query, key, value = (
            layer(x).view(batch, length, self.heads, -1).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        context = F.scaled_dot_product_attention(query, key, value)
        x = self.norm1(x + self.mix(context.transpose(1, 2).reshape(batch, length, width)))
        return self.norm2(x + self.down(F.gelu(self.up(x))))


class BertMini(nn.Module):
    """Turc et al. (2019): 4 layers of width 256. Without dropout, so that sides can agree."""

    VOCABULARY, HEADS = 30522, 4

    def __init__(self, width: int = 256, layers: int = 4) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(self.VOCABULARY, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(EncoderLayer(width, self.HEADS) for _ in range(layers))
        self.pool, self.classify = nn.Linear(width, width), nn.Linear(width, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.norm(self.words(tokens) + self.positions(places))
        for layer in self.layers:
            x = layer(x)
        return self.classify(self.pool(x[:, 0]).tanh())


def bert_mini() -> Classifier:
    return Classifier(BertMini())
