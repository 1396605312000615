"""Models of real size, from the libraries that people take them from, with random weights.

Each builder takes its sizes as arguments, and its model's ``forward(x, labels)`` returns the loss.
"""

import torch
from torch import Tensor, nn

from benchmarks.models import Classifier


class OwnLoss(nn.Module):
    """A Hugging Face model, which computes its own loss."""

    def __init__(self, network: nn.Module, autocast: bool = False) -> None:
        super().__init__()
        self.network, self.autocast = network, autocast

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.autocast):
            return self.network(x, labels=labels).loss


def from_torchvision(name: str, **settings: object) -> Classifier:
    import torchvision

    return Classifier(torchvision.models.get_model(name, **settings))


class LowRank(nn.Module):
    """LoRA (Hu et al., 2021): a frozen layer, plus a trained product of two thin matrices."""

    def __init__(self, frozen: nn.Linear, rank: int = 8, alpha: float = 16.0) -> None:
        super().__init__()
        self.frozen, self.scale = frozen, alpha / rank
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        # As after some training. From zero, `down` would get no gradient to check.
        nn.init.normal_(self.up.weight, std=0.002)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x)) * self.scale


def llama(layers: int, vocabulary: int, lora: bool = False, autocast: bool = False) -> OwnLoss:
    """SmolLM2-135M's shape. LoRA adapts the queries and values, as PEFT does by default."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        use_cache=False,
    )
    network = transformers.LlamaForCausalLM(config)
    if lora:
        network.requires_grad_(False)
        for layer in network.model.layers:
            attention = layer.self_attn
            attention.q_proj, attention.v_proj = map(LowRank, (attention.q_proj, attention.v_proj))
    return OwnLoss(network, autocast)


def bert(layers: int, vocabulary: int) -> OwnLoss:
    import transformers

    config = transformers.BertConfig(vocab_size=vocabulary, num_hidden_layers=layers)
    return OwnLoss(transformers.BertForMaskedLM(config))


def vit_tiny(layers: int, image_size: int) -> OwnLoss:
    import transformers

    config = transformers.ViTConfig(
        hidden_size=192,
        num_hidden_layers=layers,
        num_attention_heads=3,
        intermediate_size=768,
        image_size=image_size,
        num_labels=1000,
    )
    return OwnLoss(transformers.ViTForImageClassification(config))


class LastState(nn.Module):
    """Classifies a sequence by a recurrent layer's last output."""

    def __init__(self, recurrent: nn.RNNBase) -> None:
        super().__init__()
        self.recurrent = recurrent
        self.classify = nn.Linear(recurrent.hidden_size * (1 + recurrent.bidirectional), 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.recurrent(x)[0][:, -1])


def recurrent(cell: str, inputs: int, width: int, layers: int, **settings: object) -> Classifier:
    layer = getattr(nn, cell)(inputs, width, layers, batch_first=True, **settings)
    return Classifier(LastState(layer))


class BagOfItems(nn.Module):
    """Classifies a set of items by the mean of their embeddings."""

    def __init__(self, vocabulary: int, width: int = 64) -> None:
        super().__init__()
        self.table, self.classify = nn.Embedding(vocabulary, width), nn.Linear(width, 10)

    def forward(self, items: Tensor) -> Tensor:
        return self.classify(self.table(items).mean(1))


def bag_of_items(vocabulary: int) -> Classifier:
    return Classifier(BagOfItems(vocabulary))
