"""Many families of model, with few layers and small batches: what the sweep runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import real_models
from benchmarks.models import Classifier
from benchmarks.workload import Batch, Workload, masked_text, numbers, text

_WORDS = 8000


def _vision(path: str, **settings: Any) -> Classifier:
    """From one of torchvision's classes, which take a depth where its functions do not."""
    import torchvision

    if path == "ResNet":
        settings["block"] = torchvision.models.resnet.Bottleneck
    elif path == "ConvNeXt":
        stage = torchvision.models.convnext.CNBlockConfig
        settings["block_setting"] = [stage(96, 192, 1), stage(192, 384, 1), stage(384, None, 2)]
    elif path == "ShuffleNetV2":
        settings["stages_out_channels"] = [24, 116, 232, 464, 1024]
    return Classifier(getattr(torchvision.models, path)(**settings))


class _Segmenter(nn.Module):
    def __init__(self) -> None:
        from torchvision.models import resnet18
        from torchvision.models.segmentation.deeplabv3 import DeepLabHead

        super().__init__()
        self.features = nn.Sequential(*list(resnet18().children())[:6])
        self.head = DeepLabHead(128, 21, atrous_rates=(2, 4, 6))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.interpolate(self.head(self.features(x)), x.shape[2:], mode="bilinear")


class _UNet(nn.Module):
    """Ronneberger et al. (2015), with padding and BatchNorm, at widths that fit no vector."""

    def __init__(self, inputs: int = 3, width: int = 18, depth: int = 3) -> None:
        super().__init__()
        self.down, self.inner = self._pair(inputs, width), None
        if depth > 1:
            up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), _UNet(width, 2 * width, depth - 1), up)
            self.up = self._pair(2 * width, width)

    @staticmethod
    def _pair(inputs: int, width: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for channels in (inputs, width):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x if self.inner is None else self.up(torch.cat([x, self.inner(x)], 1))


def _vgg() -> Classifier:
    from torchvision.models.vgg import make_layers

    features = make_layers([32, 32, "M", 64, 64, "M", 128, 128, "M"])
    return Classifier(nn.Sequential(features, nn.Flatten(), nn.Linear(128 * 8 * 8, 10)))


def _deeplab() -> Classifier:
    return Classifier(_Segmenter())


def _unet() -> Classifier:
    return Classifier(nn.Sequential(_UNet(), nn.Conv2d(18, 10, 1)))


def _hugging_face(name: str, **settings: Any) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()  # Special tokens lie outside a small vocabulary.
    kind = getattr(transformers, name)
    config = kind.config_class(**settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    config.use_cache = False
    return real_models.OwnLoss(kind(config))


def _pixel_labels(shape: tuple[int, ...], vocabulary: int) -> Batch:
    return torch.randn(shape), torch.randint(10, (shape[0], *shape[2:]))


def _transcripts(shape: tuple[int, ...], vocabulary: int) -> Batch:
    return torch.randn(shape), torch.randint(1, 32, (shape[0], 24))


def _convolutional(
    build: Callable[[], nn.Module], *shape: int, draw: Callable[..., Batch] = numbers
) -> Workload:
    title = f"batch {shape[0]}, {'x'.join(map(str, shape[1:]))}"
    return Workload(title, build, (3, *shape[1:]), shape[0], draw=draw, kinks=True, calm=True)


def _named(name: str, *shape: int, **settings: Any) -> Workload:
    return _convolutional(partial(real_models.from_torchvision, name, **settings), *shape)


def _adamw(
    build: Callable[..., nn.Module], shape: tuple[int, ...], draw: Callable[..., Batch], **rest: Any
) -> Workload:
    title = f"batch {shape[0]}, {'x'.join(map(str, shape[1:]))}"
    training = {"optimizer": "adamw", "rate": 1e-4, "calm": True}
    return Workload(title, build, shape[1:], shape[0], draw=draw, **training, **rest)


def _with_vocabulary(name: str, vocabulary: int, **settings: Any) -> nn.Module:
    return _hugging_face(name, vocab_size=vocabulary, **settings)


def _language(
    name: str, *shape: int, draw: Callable[..., Batch] = text, kinks: bool = False, **settings: Any
) -> Workload:
    build = partial(_with_vocabulary, name, **settings)
    return _adamw(build, shape, draw, sizes={"vocabulary": _WORDS}, kinks=kinks)


def _recurrent(cell: str, *shape: int, width: int, **settings: Any) -> Workload:
    build = partial(real_models.recurrent, cell, shape[-1], width, 1, **settings)
    return _adamw(build, shape, numbers)


_DECODER = {
    "hidden_size": 448,
    "intermediate_size": 1216,
    "num_hidden_layers": 2,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
}
_SWIN = {
    "patch_size": [4, 4],
    "embed_dim": 96,
    "depths": [2, 2],
    "num_heads": [3, 6],
    "window_size": [7, 7],
}

ZOO = {
    "resnet18-odd": _named("resnet18", 5, 97, 131),
    "resnext": _convolutional(
        partial(_vision, "ResNet", layers=[1] * 4, groups=32, width_per_group=4), 4, 112, 112
    ),
    "regnet": _named("regnet_x_400mf", 4, 112, 112),
    "vgg": _convolutional(_vgg, 8, 64, 64),
    "squeezenet": _named("squeezenet1_1", 4, 161, 161),
    "densenet": _convolutional(partial(_vision, "DenseNet", block_config=(3, 3, 3)), 4, 128, 128),
    "shufflenet": _convolutional(
        partial(_vision, "ShuffleNetV2", stages_repeats=[2, 3, 2]), 8, 160, 160
    ),
    "mobilenetv3": _named("mobilenet_v3_small", 8, 160, 160),
    "convnext": _convolutional(partial(_vision, "ConvNeXt"), 4, 112, 112),
    "swin": _adamw(partial(_vision, "SwinTransformer", **_SWIN), (4, 3, 112, 112), numbers),
    "vit": _adamw(partial(real_models.vit_tiny, 2, 176), (7, 3, 176, 176), numbers),
    "deeplab": _convolutional(_deeplab, 2, 129, 129, draw=_pixel_labels),
    "unet": _convolutional(_unet, 2, 100, 140, draw=_pixel_labels),
    "segformer": _convolutional(
        partial(_hugging_face, "SegformerForSemanticSegmentation", depths=[1] * 4, num_labels=10),
        *(2, 128, 128),
        draw=_pixel_labels,
    ),
    "wav2vec2": _adamw(
        partial(
            _hugging_face,
            "Wav2Vec2ForSequenceClassification",
            num_labels=10,
            num_hidden_layers=1,
            hidden_size=384,
            intermediate_size=1536,
            conv_dim=[256] * 7,
            apply_spec_augment=False,
        ),
        (2, 16000),
        numbers,
    ),
    "whisper": _adamw(
        partial(
            _hugging_face,
            "WhisperForConditionalGeneration",
            encoder_layers=1,
            decoder_layers=1,
            max_source_positions=300,
            vocab_size=_WORDS,
            pad_token_id=0,
            decoder_start_token_id=1,
        ),
        (2, 80, 600),
        _transcripts,
    ),
    "gru": _recurrent("GRU", 32, 50, 96, width=256),
    "rnn": _recurrent("RNN", 32, 50, 96, width=256),
    "bilstm": _recurrent("LSTM", 13, 35, 50, width=150, bidirectional=True),
    "gpt2": _language("GPT2LMHeadModel", 2, 128, n_layer=2, n_embd=384, n_head=6),
    "qwen2": _language("Qwen2ForCausalLM", 1, 301, **_DECODER),
    "gemma2": _language("Gemma2ForCausalLM", 2, 128, head_dim=64, sliding_window=64, **_DECODER),
    "t5": _language(
        "T5ForConditionalGeneration", 2, 96, num_layers=1, decoder_start_token_id=0, kinks=True
    ),
    "distilbert": _language("DistilBertForMaskedLM", 2, 128, draw=masked_text, n_layers=1),
    "albert": _language(
        "AlbertForMaskedLM",
        *(3, 77),
        draw=masked_text,
        num_hidden_layers=3,
        hidden_size=312,
        num_attention_heads=12,
        intermediate_size=1248,
    ),
}
