from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import popxl
from popxl import ops


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def load(stream_like: np.ndarray) -> tuple[popxl.HostToDeviceStream, popxl.Tensor]:
    stream = popxl.h2d_stream(stream_like.shape, popxl.dtype.as_dtype(stream_like))
    return stream, ops.host_load(stream)


def store(tensor: popxl.Tensor) -> popxl.DeviceToHostStream:
    stream = popxl.d2h_stream(tensor.shape, tensor.dtype)
    ops.host_store(stream, tensor)
    return stream


def evaluate(build: Callable[..., Any], *arrays: np.ndarray, replicas: int = 1) -> list[np.ndarray]:
    """Streams the arrays through ``build``. With replicas, each has a row for every one."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        loaded = [load(array[0, ...] if replicas > 1 else array) for array in arrays]
        results = build(*(tensor for _, tensor in loaded))
        streams = [*map(store, [results] if isinstance(results, popxl.Tensor) else results)]
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run({s: x for (s, _), x in zip(loaded, arrays, strict=True)})
    return [outputs[stream] for stream in streams]


def assert_close(ours: Iterable[Any], theirs: Iterable[Any]) -> None:
    for x, y in zip(ours, theirs, strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)
