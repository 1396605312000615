import torch
from torch import nn


class WithLoss(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args):
        result = self.layer(*args)
        return result, nn.functional.mse_loss(result, torch.ones_like(result))
