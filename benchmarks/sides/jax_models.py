"""The models again, in JAX. Weights keep PyTorch's names, and are stored as XLA likes them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models import BertMini

Weights = Mapping[str, Array]


def axes(name: str, rank: int) -> tuple[int, ...]:
    """The order in which a PyTorch weight's axes are stored."""
    if rank == 2 and not name.endswith(("words.weight", "positions.weight")):
        return (1, 0)
    return (2, 3, 1, 0) if rank == 4 else tuple(range(rank))


def _linear(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def _norm(w: Weights, name: str, x: Array) -> Array:
    """Group norm for images, and layer norm for sequences."""
    grouped, over = (x.reshape(*x.shape[:3], 32, -1), (1, 2, 4)) if x.ndim == 4 else (x, -1)
    centred = grouped - grouped.mean(over, keepdims=True)
    y = centred * jax.lax.rsqrt(jnp.square(centred).mean(over, keepdims=True) + 1e-5)
    return y.reshape(x.shape) * w[f"{name}.weight"] + w[f"{name}.bias"]


def _convolve(w: Weights, name: str, x: Array, stride: int) -> Array:
    kernel = w[f"{name}.weight"]
    padding = [(len(kernel) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def mlp(w: Weights, x: Array) -> Array:
    return _linear(w, "2", jax.nn.relu(_linear(w, "0", x)))


def resnet(w: Weights, x: Array) -> Array:
    x = jax.nn.relu(_norm(w, "bn1", _convolve(w, "conv1", x, 2)))
    padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in w else 1
        y = jax.nn.relu(_norm(w, f"{block}.bn1", _convolve(w, f"{block}.conv1", x, stride)))
        y = _norm(w, f"{block}.bn2", _convolve(w, f"{block}.conv2", y, 1))
        if stride == 2:
            x = _norm(w, f"{block}.downsample.1", _convolve(w, f"{block}.downsample.0", x, 2))
        x = jax.nn.relu(x + y)
    return _linear(w, "fc", x.mean((1, 2)))


def bert(w: Weights, tokens: Array) -> Array:
    x = _norm(w, "norm", w["words.weight"][tokens] + w["positions.weight"][: tokens.shape[1]])
    for layer in (f"layers.{index}" for index in range(4)):
        heads = (
            _linear(w, f"{layer}.{part}", x).reshape(*x.shape[:2], BertMini.HEADS, -1)
            for part in ("query", "key", "value")
        )
        context = jax.nn.dot_product_attention(*heads).reshape(x.shape)
        x = _norm(w, f"{layer}.norm1", x + _linear(w, f"{layer}.mix", context))
        hidden = jax.nn.gelu(_linear(w, f"{layer}.up", x), approximate=False)
        x = _norm(w, f"{layer}.norm2", x + _linear(w, f"{layer}.down", hidden))
    return _linear(w, "classify", jnp.tanh(_linear(w, "pool", x[:, 0])))
