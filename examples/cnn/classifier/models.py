"""torchvision's classifiers, with the chosen normalisation, precision and pipeline stages."""

import re
from argparse import Namespace
from typing import Any

import torch
import torchvision
from torch import nn

import poptorch
from classifier.config import suggestion
from classifier.data import augment
from classifier.errors import UsageError

_ALIASES = {"mobilenet": "mobilenet_v2"}


def _torchvision_name(model: str) -> str:
    name = _ALIASES.get(model, model.lower().replace("-", "_"))
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise UsageError(
            f"Unknown model {model!r}. {suggestion(name, known)}Choose from: {', '.join(known)}."
        )
    return name


def image_size(args: Namespace) -> int:
    """The side of the square images that the model is given."""
    name = _torchvision_name(args.model)
    if args.image_size:
        return args.image_size
    if args.data == "cifar10":
        return 32
    return next(iter(torchvision.models.get_model_weights(name))).transforms().crop_size[0]


def create(args: Namespace, classes: int) -> nn.Module:
    """A freshly initialised network, whose state dict has torchvision's names."""
    name, size = _torchvision_name(args.model), image_size(args)
    extras: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        extras = {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit_"):
        extras = {"image_size": size}
    elif name.startswith(("resnet", "resnext", "wide_resnet")):
        # Blocks that start as the identity bear higher learning rates (arXiv:1706.02677).
        extras = {"zero_init_residual": True}
    try:
        network = torchvision.models.get_model(name, num_classes=classes, **extras)
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError) as error:
        raise UsageError(
            f"{args.model} cannot take {size}x{size} images ({error}). Try --image-size 224."
        ) from None
    _set_norms(network, args)
    _split(network, args.pipeline_splits)
    return (network.half() if args.precision == "16.16" else network).train()


def add_recomputation_checkpoints(network: nn.Module, patterns: list[str]) -> None:
    """Keep the outputs of the layers whose names match, and recompute what lies between."""
    layers = _layers(network)
    chosen = set()
    for pattern in patterns:
        try:
            matches = {name for name in layers if re.fullmatch(pattern, name)}
        except re.error as error:
            raise UsageError(f"{pattern!r} is not a regular expression: {error}.") from None
        if not matches:
            raise UsageError(
                f"--recompute-checkpoints {pattern} matches no layer. {_layer_help(layers)}"
            )
        chosen |= matches
    for name in chosen:
        layers[name].register_forward_hook(
            lambda layer, inputs, output: poptorch.recomputationCheckpoint(output)
        )


class Classifier(nn.Module):
    """Images to logits or, given labels, to the loss and the number of right answers."""

    def __init__(self, network: nn.Module, args: Namespace, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.network = network
        self.dtype = augment.compute_dtype(args)
        self.normalize = args.normalization_location == "ipu"
        self.label_smoothing = label_smoothing

    def forward(self, images: torch.Tensor, labels: torch.Tensor | None = None) -> Any:
        if self.normalize:
            images = augment.normalize(images)
        logits = self.network(images.to(self.dtype)).float()
        if labels is None:
            return logits
        loss = nn.functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        return loss, (logits.argmax(dim=1) == labels).float().sum()


def _set_norms(network: nn.Module, args: Namespace) -> None:
    for name, layer in list(network.named_modules()):
        if not isinstance(layer, nn.BatchNorm2d):
            continue
        channels, groups = layer.num_features, args.norm_num_groups
        if args.norm_type == "batch":
            layer.eps, layer.momentum = args.norm_eps, args.batchnorm_momentum
        elif args.norm_type == "none":
            network.set_submodule(name, nn.Identity())
        elif channels % groups:
            raise UsageError(
                f"{name} has {channels} channels, which do not divide into {groups} groups. "
                "Choose a smaller --norm-num-groups."
            )
        else:
            norm = nn.GroupNorm(groups, channels, eps=args.norm_eps)
            norm.weight, norm.bias = layer.weight, layer.bias
            network.set_submodule(name, norm)


def _split(network: nn.Module, splits: list[str]) -> None:
    layers = _layers(network)
    names = [split.replace(".", "/") for split in splits]
    for name in names:
        if name not in layers:
            raise UsageError(
                f"--pipeline-splits {name} names no layer. "
                f"{suggestion(name, layers)}{_layer_help(layers)}"
            )
    if names != [name for name in layers if name in names]:
        raise UsageError("List --pipeline-splits once each, in the order of the model's layers.")
    for stage, name in enumerate(names, start=1):
        block = poptorch.BeginBlock(layers[name], ipu_id=stage)
        network.set_submodule(name.replace("/", "."), block)


def _layers(network: nn.Module) -> dict[str, nn.Module]:
    return {name.replace(".", "/"): layer for name, layer in network.named_modules() if name}


def _layer_help(layers: dict[str, nn.Module]) -> str:
    return f"The outer layers are: {', '.join(name for name in layers if name.count('/') < 2)}."
