"""The optimiser and its schedules. These depend only on how far the run has got, so they resume."""

import math
from argparse import Namespace

import torch

import poptorch


def parameter_groups(args: Namespace, network: torch.nn.Module) -> list[dict[str, object]]:
    """Biases and the scales of norms do not decay."""
    weights = list(network.parameters())
    return [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": args.weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]


def create(args: Namespace, network: torch.nn.Module) -> torch.optim.Optimizer:
    groups = parameter_groups(args, network)
    scale = loss_scale(args, epoch=1)
    common = {"lr": args.lr, "loss_scaling": scale}
    if args.optimizer in ("adamw", "lamb"):
        kind = poptorch.optim.AdamW if args.optimizer == "adamw" else poptorch.optim.LAMB
        return kind(groups, eps=args.optimizer_eps, **common)
    if args.momentum:  # Left out, it is a constant zero, and needs no state.
        common["momentum"] = args.momentum
    if args.optimizer == "sgd":
        return poptorch.optim.SGD(groups, use_combined_accum=False, **common)
    if args.optimizer == "sgd_combined":
        return poptorch.optim.SGD(groups, use_combined_accum=True, velocity_scaling=scale, **common)
    return poptorch.optim.RMSprop(
        groups,
        alpha=args.rmsprop_decay,
        eps=args.optimizer_eps,
        use_tf_variant=args.optimizer == "rmsprop_tf",
        **common,
    )


def learning_rate(args: Namespace, step: int, steps_per_epoch: int) -> float:
    """The rate for ``step``, counted from 0 over the whole run."""
    epochs = decays = step / steps_per_epoch
    if args.lr_scheduler_freq:
        decays = math.floor(step * args.lr_scheduler_freq / steps_per_epoch)
        epochs = decays / args.lr_scheduler_freq
    if args.lr_schedule == "cosine":
        factor = (1 + math.cos(math.pi * epochs / args.epoch)) / 2
    elif args.lr_schedule == "exponential":
        factor = args.lr_decay**decays
    else:
        factor = args.lr_decay ** sum(epochs >= epoch for epoch in args.lr_epoch_decay)
    if args.warmup_epoch:
        factor *= min(1.0, (step + 1) / (args.warmup_epoch * steps_per_epoch))
    return args.lr * factor


def loss_scale(args: Namespace, epoch: int) -> float:
    """The scale for ``epoch``, counted from 1. It doubles at even intervals up to the final one."""
    initial = args.initial_loss_scaling or args.loss_scaling
    levels = math.ceil(math.log2(args.loss_scaling / initial)) + 1
    return min(args.loss_scaling, initial * 2 ** ((epoch - 1) * levels // args.epoch))
