"""JAX: one ``jit`` round the whole call, ``lax.scan`` for its loops, and donated state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.sides import jax_models
from benchmarks.sides.side import Changes, Result, Side, sketches
from benchmarks.workload import BETAS, DECAY, EPS, MOMENTUM, Workload

Tree = Any


def _sgd(rate: float, gradient: Array, weight: Array, velocity: Array) -> tuple[Array, ...]:
    velocity = MOMENTUM * velocity + gradient
    return weight - rate * velocity, velocity


def _lamb(rate: float, gradient: Array, weight: Array, mean: Array, square: Array) -> tuple:
    mean = BETAS[0] * mean + (1 - BETAS[0]) * gradient
    square = BETAS[1] * square + (1 - BETAS[1]) * gradient**2
    step = mean / (jnp.sqrt(square) + EPS) + DECAY * weight
    size, step_size = jnp.linalg.norm(weight), jnp.linalg.norm(step)
    trust = jnp.where(size * step_size > 0, size / step_size, 1.0)
    return weight - rate * trust * step, mean, square


def _training_call(workload: Workload) -> Callable[[Tree, Tree], Tree]:
    network = getattr(jax_models, workload.family)
    rule = _sgd if workload.optimizer == "momentum" else _lamb

    @jax.value_and_grad
    def differentiate(weights: Tree, x: Array, labels: Array) -> Array:
        scores = jax.nn.log_softmax(network(weights, x))
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean() / workload.accumulation

    def step(state: Tree, batches: Tree) -> Tree:
        weights = {name: tensors[0] for name, tensors in state.items()}

        def accumulate(totals: Tree, batch: Tree) -> Tree:
            loss, gradients = differentiate(weights, *batch)
            return jax.tree.map(jnp.add, totals, gradients), loss

        if workload.accumulation == 1:
            loss, gradients = differentiate(weights, *(data[0] for data in batches))
        else:
            zeros = jax.tree.map(jnp.zeros_like, weights)
            gradients, loss = jax.lax.scan(accumulate, zeros, batches)
        return {n: rule(workload.rate, gradients[n], *state[n]) for n in state}, loss

    def call(state: Tree, batches: Tree) -> Tree:
        if workload.iterations == 1:
            return step(state, [data[0] for data in batches])
        return jax.lax.scan(step, state, batches)

    return jax.jit(call, donate_argnums=0)


def prepare(workload: Workload, device: str) -> Callable[[], Side]:
    model, (x, labels) = workload.model(), workload.data()
    grid = (workload.iterations, workload.accumulation, workload.micro_batch)
    x = x.movedim(1, -1) if x.dim() == 4 else x
    batches = [data.unflatten(0, grid).contiguous().numpy() for data in (x, labels)]
    changes, state = Changes(model), {}
    for name, weight in model.network.named_parameters():
        stored = weight.detach().numpy().transpose(jax_models.axes(name, weight.dim()))
        zeros = [np.zeros_like(stored)] * (1 if workload.optimizer == "momentum" else 2)
        state[name] = tuple(map(jnp.array, [stored, *zeros]))

    def start() -> Side:
        train = _training_call(workload)

        def call() -> None:
            nonlocal state
            state, _ = jax.block_until_ready(train(state, batches))

        def stored(slot: int) -> dict[str, np.ndarray]:
            arrays = {name: np.asarray(slots[slot]) for name, slots in state.items()}
            return {
                f"network.{name}": x.transpose(np.argsort(jax_models.axes(name, x.ndim)))
                for name, x in arrays.items()
            }

        def result(_: None) -> Result:
            return {
                "change": changes.of_weights(stored(0)),
                "gradient": sketches(stored(1).items()),
            }

        return Side(call, result)

    return start
