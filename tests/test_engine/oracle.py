"""The plain loop: eager PyTorch, one micro-batch at a time, and the SDK's update formulas."""

import copy
from dataclasses import dataclass, field

import torch

import poptorch


def _sgd(w, g, s, h, clip):
    velocity = h.get("momentum", 0) * s.get("v", 0) + (1 - h.get("dampening", 0)) * (
        g + h.get("weight_decay", 0) * w
    )
    s["v"] = velocity
    if h.get("nesterov"):
        velocity = g + h.get("weight_decay", 0) * w + h["momentum"] * velocity
    return velocity


def _moments(g, s, h):
    beta1, beta2 = h.get("betas", (0.9, 0.999))
    s["t"] = s.get("t", 0) + 1
    s["m"] = beta1 * s.get("m", 0) + (1 - beta1) * g
    s["v"] = beta2 * s.get("v", 0) + (1 - beta2) * g * g
    if not h.get("bias_correction", True):
        return s["m"] / (s["v"].sqrt() + h["eps"])
    return s["m"] / (1 - beta1 ** s["t"]) / ((s["v"] / (1 - beta2 ** s["t"])).sqrt() + h["eps"])


def _adam(w, g, s, h, clip):
    return _moments(g * clip + h.get("weight_decay", 0) * w, s, h)


def _adamw(w, g, s, h, clip):
    return _moments(g * clip, s, h) + h.get("weight_decay", 0.01) * w


def _lamb(w, g, s, h, clip):
    x = _moments(g, s, h) + h.get("weight_decay", 0.01) * w
    size = w.norm().clamp(max=h.get("max_weight_norm", 65500))
    return x * (size / x.norm() if size > 0 and x.norm() > 0 else 1)


def _rmsprop(w, g, s, h, clip):
    alpha, tensorflow = h.get("alpha", 0.99), h.get("use_tf_variant", False)
    g = g + h.get("weight_decay", 0) * w
    square = s["s"] = alpha * s.get("s", float(tensorflow)) + (1 - alpha) * g * g
    if h.get("centered"):
        s["a"] = alpha * s.get("a", 0) + (1 - alpha) * g
        square = square - s["a"] ** 2
    x = g / ((square + h["eps"]).sqrt() if tensorflow else square.sqrt() + h["eps"])
    s["v"] = h.get("momentum", 0) * s.get("v", 0) + x
    return s["v"]


FORMULAS = {"SGD": _sgd, "Adam": _adam, "AdamW": _adamw, "LAMB": _lamb, "RMSprop": _rmsprop}


@dataclass
class Optimizer:
    kind: str
    settings: dict

    def build(self, model):
        return getattr(poptorch.optim, self.kind)(model.parameters(), **self.settings)

    def update(self, weights, gradients, states):
        limit, clip = self.settings.get("max_grad_norm"), 1.0
        if limit and self.kind != "SGD":
            clip = limit / max(limit, _norm(gradients))
        formula = FORMULAS[self.kind]
        steps = [
            formula(w, g, s, self.settings, clip)
            for w, g, s in zip(weights, gradients, states, strict=True)
        ]
        if limit and self.kind == "SGD":  # The SDK clips the velocity.
            steps = [step * limit / max(limit, _norm(steps)) for step in steps]
        for weight, step in zip(weights, steps, strict=True):
            weight -= self.settings["lr"] * step


def _norm(tensors):
    return torch.cat([x.flatten() for x in tensors]).norm().item()


def _with(kind, **settings):
    # A large eps keeps the adaptive rules from magnifying rounding in gradients near zero.
    return Optimizer(kind, {"lr": 0.03, **({} if kind == "SGD" else {"eps": 1e-3}), **settings})


OPTIMIZERS = {
    "sgd": _with("SGD", weight_decay=0.1, dampening=0.2, loss_scaling=8.0),
    "sgd-momentum": _with("SGD", momentum=0.9, dampening=0.1, weight_decay=0.1, loss_scaling=4.0),
    "sgd-nesterov": _with("SGD", momentum=0.8, nesterov=True, weight_decay=0.1),
    "sgd-clipped": _with("SGD", momentum=0.9, max_grad_norm=0.05),
    "sgd-combined": _with(
        "SGD",
        momentum=0.9,
        dampening=0.1,
        weight_decay=0.1,
        use_combined_accum=True,
        loss_scaling=16.0,
        velocity_scaling=4.0,
    ),
    "sgd-combined-nesterov": _with(
        "SGD", momentum=0.9, nesterov=True, weight_decay=0.1, use_combined_accum=True
    ),
    "adam": _with("Adam", betas=(0.8, 0.9), weight_decay=0.1, loss_scaling=32.0),
    "adamw-clipped": _with("AdamW", weight_decay=0.2, max_grad_norm=0.05, loss_scaling=2.0),
    "lamb": _with("LAMB", max_weight_norm=1.0),
    "lamb-uncorrected": _with("LAMB", bias_correction=False, weight_decay=0.1),
    "rmsprop-centered": _with("RMSprop", lr=0.003, centered=True, momentum=0.5, weight_decay=0.1),
    "rmsprop-tensorflow": _with("RMSprop", use_tf_variant=True, momentum=0.5, alpha=0.9),
}


@dataclass
class Run:
    """One way to batch a training run."""

    optimizer: Optimizer = field(default_factory=lambda: OPTIMIZERS["sgd-momentum"])
    iterations: int = 2
    accumulation: int = 4
    replicas: int = 1
    mean: bool = True
    micro_batch: int = 3
    calls: int = 2

    @property
    def samples(self):
        return self.iterations * self.accumulation * self.replicas * self.micro_batch

    def options(self, backend="direct", fusion=None, options=None):
        options = options or poptorch.Options().replicationFactor(self.replicas)
        options.deviceIterations(self.iterations).outputMode(poptorch.OutputMode.All)
        options.Training.gradientAccumulation(self.accumulation)
        reduction = poptorch.ReductionType.Mean if self.mean else poptorch.ReductionType.Sum
        options.Training.accumulationAndReplicationReductionType(reduction)
        options.Tremula.backend(backend)
        if fusion:
            options.Tremula.maxFusion(fusion)
        return options

    def plain_loop(self, model, batches):
        """The trained state, as the first replica has it, and each call's losses."""
        replicas = [copy.deepcopy(model) for _ in range(self.replicas)]
        weights = [w for w in replicas[0].parameters() if w.requires_grad]
        states, losses = [{} for _ in weights], []
        for batch in batches:
            micro_batches = zip(*(x.split(self.micro_batch) for x in batch), strict=True)
            for _ in range(self.iterations):
                for _ in range(self.accumulation):
                    for replica in replicas:
                        losses.append(replica(*next(micro_batches))[-1])
                        losses[-1].sum().backward()
                self._update(replicas, weights, states)
        return replicas[0].state_dict(), torch.stack(losses).detach().view(len(batches), -1)

    @torch.no_grad()
    def _update(self, replicas, weights, states):
        copies = [[w for w in replica.parameters() if w.requires_grad] for replica in replicas]
        divisor = self.accumulation * self.replicas if self.mean else 1
        gradients = [sum(w.grad for w in same) / divisor for same in zip(*copies, strict=True)]
        self.optimizer.update(weights, gradients, states)
        for own in copies:
            for weight, new in zip(own, weights, strict=True):
                weight.copy_(new)
                weight.grad = None

    def check(self, model, options, tolerance=2e-5):
        """Train through PopTorch, compare with the plain loop, and return the summary."""
        batches = [model.data(self.samples) for _ in range(self.calls)]
        expected, expected_losses = self.plain_loop(model, batches)
        trainer = poptorch.trainingModel(model, options, self.optimizer.build(model))
        losses = torch.stack([trainer(*batch)[-1].flatten() for batch in batches])
        close = {"atol": tolerance, "rtol": 10 * tolerance}
        torch.testing.assert_close(losses, expected_losses, **close)
        torch.testing.assert_close(dict(model.state_dict()), dict(expected), **close)
        summary = trainer.summary()
        trainer.destroy()
        return summary
