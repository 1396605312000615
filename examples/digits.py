"""Train a small classifier on handwritten digits, with PopTorch and with eager PyTorch.

The images ship with scikit-learn (Alpaydin and Kaynak's set, from the UCI repository).
"""

import copy
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import poptorch

BATCH, STEPS, EPOCHS, RATE = 8, 180, 40, 0.01


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        scores = self.layers(images)
        return scores if labels is None else F.cross_entropy(scores, labels)


def train_with_poptorch(model: Classifier, epochs: list[tuple[Tensor, Tensor]]) -> float:
    options = poptorch.Options().deviceIterations(STEPS)  # One call is a whole epoch.
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    trainer = poptorch.trainingModel(model, options, optimizer)
    start = time.perf_counter()
    trainer.compile(*epochs[0])
    print(f"Compiled in {time.perf_counter() - start:.1f} s: {trainer.summary()}")
    start = time.perf_counter()
    for images, labels in epochs:
        trainer(images, labels)
    return time.perf_counter() - start


def train_eagerly(model: Classifier, epochs: list[tuple[Tensor, Tensor]]) -> float:
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, fused=True)
    start = time.perf_counter()
    for images, labels in epochs:
        for batch in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    train, test = torch.randperm(len(images)).tensor_split([BATCH * STEPS])
    orders = [train[torch.randperm(len(train))] for _ in range(EPOCHS)]
    epochs = [(images[order], labels[order]) for order in orders]
    untrained, seconds = Classifier(), []
    print(f"Training on {len(train):,} digits, for {STEPS * EPOCHS:,} steps of {BATCH}")
    for name, run in (("Tremula", train_with_poptorch), ("Eager PyTorch", train_eagerly)):
        model = copy.deepcopy(untrained)
        seconds.append(run(model, epochs))
        accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
        print(
            f"{name:14} {seconds[-1]:6.2f} s, accuracy {accuracy:.1%} on {len(test)} unseen digits"
        )
    print(f"Tremula's steps ran at {seconds[1] / seconds[0]:.1f}x the speed of eager PyTorch's.")


if __name__ == "__main__":
    main()
