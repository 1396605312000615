"""Serving: any shape at once, versions for those that recur, and one copy of the weights."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tremula.onnx
from tests.test_onnx.models import DIRECT, assert_same, build, eagerly, floats, normal, oracle
from tremula.errors import InputError
from tremula.onnx import backend


def with_open_shapes(model):
    for info in model.graph.input:
        info.type.tensor_type.ClearField("shape")
    return model


def test_only_shapes_that_recur_are_built():
    model = with_open_shapes(build("y = MatMul(x, w)", {"x": normal(1, 3)}, {"w": normal(3, 4)}))
    prepared, counts = backend.prepare(model), []
    for rows in (1, 2, 3, 2, 2, 4, 4, *[5] * 120):
        inputs = {"x": normal(rows, 3, seed=len(counts))}
        assert_same(prepared.run(inputs), [inputs["x"] @ normal(3, 4)])
        counts.append(len(prepared._versions))
    assert counts[:8] == [0, 0, 0, 0, 1, 1, 1, 1]
    assert counts[-1] == 2


def test_lengths_that_come_in_turn_are_built_only_if_all_can_be_kept():
    model = build("y = Neg(x)", {"x": normal(1)})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    for lengths, versions in [(17, 0), (2, 2)]:
        prepared = backend.prepare(model)
        for length in [*range(1, lengths + 1)] * 110:
            prepared.run([np.zeros(length, np.float32)])
        assert len(prepared._versions) == versions


def test_versions_share_weights_and_their_packed_forms():
    weights = {"v": normal(256, 256), "w": normal(256, 256, seed=1)}
    nodes = "a = MatMul(x, v) t = Exp(w) y = MatMul(a, t)"
    model = with_open_shapes(build(nodes, {"x": normal(1, 256)}, weights))
    prepared, held = backend.prepare(model, tuning=DIRECT), []
    for rows in (32, 48, 64):
        inputs = {"x": normal(rows, 256) / 256}
        assert_same(prepared.run(inputs), oracle(model, inputs), 1e-3)
        tensors = (*prepared._state.tensors.values(), *prepared._state.derived.values())
        held.append({x.data_ptr() for x in tensors})
    assert held[0] == held[1] == held[2]
    assert prepared._frozen["v"].tensor.data_ptr() in held[0]
    assert not any(version.program.graph.constants for _, version in prepared._versions.values())


def test_a_built_version_checks_indices_and_leaves_its_inputs_alone():
    table, inputs = normal(5, 3), {"i": np.array([0, 4]), "x": normal(2, 3)}
    model = build("a = Gather(w, i) b = Relu(x) y = Add(b, a)", inputs, {"w": table})
    prepared = backend.prepare(model, tuning=DIRECT)
    for indices in ([0, 4], [-5, 4]):
        inputs["i"] = np.array(indices)
        assert_same(prepared.run(inputs), [table[indices] + normal(2, 3).clip(0)])
        np.testing.assert_array_equal(inputs["x"], normal(2, 3))
    for indices in ([0, 5], [-6, 0]):
        with pytest.raises(InputError, match="out of range"):
            prepared.run(inputs | {"i": np.array(indices)})


def test_an_input_may_override_an_initializer():
    model = build(
        "t = Neg(w) y = Add(x, t)", {"x": normal(3), "w": normal(3)}, {"w": floats(1, 2, 3)}
    )
    for tuning in (None, DIRECT):
        prepared = backend.prepare(model, tuning=tuning)
        for inputs in ({"x": floats(0, 0, 0)}, {"x": floats(0, 0, 0), "w": floats(4, 5, 6)}) * 2:
            assert_same(prepared.run(inputs), [-inputs.get("w", floats(1, 2, 3))])


def test_half_precision_keeps_its_types_however_it_runs():
    inputs, weights = {"x": np.float16(normal(2, 3))}, {"w": np.float16(normal(3, 3))}
    nodes = (
        "a = MatMul(x, w) c = Less(a, x) y = Where(c, a, x) z = Cast<to=1>(y) h = CastLike(z, w)"
    )
    model = build(nodes, inputs, weights, "yzh")
    for tuning in (None, DIRECT):
        assert_same(backend.prepare(model, tuning=tuning).run(inputs), oracle(model, inputs), 2e-3)


def test_a_result_does_not_alias_a_weight():
    prepared = backend.prepare(build("y = Identity(w)", {}, {"w": normal(300)}))
    for _ in range(4):
        (y,) = prepared.run({})
        assert_same([y], [normal(300)])
        y[:] = 0


def test_an_interpreted_result_aliases_no_weight_input_or_other_result():
    nodes = """a = Slice(w, i, j) b = Identity(x) c = Neg(x) d = Transpose(c)
        e = Constant<value_ints=[1]>()"""
    inputs = {"x": normal(1, 3), "i": np.int64([0]), "j": np.int64([2])}
    model = build(nodes, inputs, {"w": normal(300)}, "abcde")
    with torch.inference_mode():
        prepared = backend.prepare(model)
        results = prepared.run(inputs)
    for found, expected in zip(results, oracle(model, inputs), strict=True):
        assert_same([found], [expected])
        found[:] = 7
    assert_same([inputs["x"]], [normal(1, 3)])
    assert_same(prepared.run(inputs), oracle(model, inputs))


def test_a_shape_may_depend_on_a_random_operator():
    nodes = """n = RandomNormalLike(x) s = Mul(n, scale) a = Add(x, s) c = Greater(a, zero)
        p = NonZero(c) y = Gather(a, p)"""
    inputs = {"x": floats(1, -2, 3, -4), "scale": floats(0)}
    model = build(nodes, inputs, {"zero": np.float32(0)})
    prepared = backend.prepare(model)
    for _ in range(3):
        assert_same(prepared.run(inputs), oracle(model, inputs))
    assert "NonZero" in str(prepared.obstacle)
    with pytest.raises(tremula.onnx.NotStaticError, match="NonZero"):
        prepared.build(inputs)


@pytest.mark.parametrize("tuning", [None, DIRECT])
def test_bad_inputs(tuning):
    model = build("y = Gather(w, i)", {"i": np.int64([0])}, {"w": normal(3)})
    prepared = backend.prepare(model, tuning=tuning)
    with pytest.raises(InputError, match="Gather node"):
        prepared.run({"i": np.int64([3])})
    with pytest.raises(InputError, match="'i' is missing"):
        prepared.run({})


def test_the_phase_of_a_steady_signal_is_a_number():
    """Most of its bins cancel, and exporters write the phase as atan(imaginary / real)."""
    nodes = "y = STFT(x, step, window) r, i = Split<axis=3>(y) q = Div(i, r) phase = Atan(q)"
    weights = {"step": np.array(5), "window": torch.hann_window(20).numpy()}
    inputs = {"x": np.full((1, 40), -0.02237547, np.float32)}
    model = build(nodes, inputs, weights, ["y", "phase"])
    bins, phase = backend.prepare(model).run(inputs)
    assert_same([bins], oracle(model, inputs)[:1])
    assert np.isfinite(phase).all()
    assert (bins[:, :, 0, 1] > 0).all(), "a negative mean has the phase pi"


def test_a_language_model_decodes_with_its_cache():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.LlamaForCausalLM(config)

        def forward(self, ids, positions, mask, keys, values):
            cache = transformers.DynamicCache([(keys, values)])
            logits = self.inner(ids, mask, positions, cache).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    def feed(ids, keys, values):
        positions = np.arange(ids.shape[1])[None] + keys.shape[2]
        mask = np.float32(np.arange(positions.max() + 1) > positions[..., None])[None] * -1e9
        return {"ids": ids, "positions": positions, "mask": mask, "keys": keys, "values": values}

    file, example = io.BytesIO(), feed(np.int64([[1, 2]]), *[normal(1, 2, 3, 8)] * 2)
    axes = {name: list(range(x.ndim)) for name, x in example.items()}
    with warnings.catch_warnings(action="ignore"):
        tensors = tuple(map(torch.tensor, example.values()))
        torch.onnx.export(
            Decoder().eval(), tensors, file, input_names=list(axes), dynamic_axes=axes, dynamo=False
        )
    prepared, session = (
        backend.prepare(file.getvalue()),
        onnxruntime.InferenceSession(file.getvalue()),
    )
    inputs = feed(np.int64([[3, 9, 4]]), *[normal(1, 2, 0, 8)] * 2)
    for _ in range(4):
        logits, *cache = results = prepared.run(inputs)
        assert_same(results, session.run(None, inputs))
        inputs = feed(logits[:, -1:].argmax(-1), *cache)
    prepared.build(inputs)
    assert_same(prepared.run(inputs), session.run(None, inputs))


def published(repository, file):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")


SENTENCES = {
    "input_ids": np.random.default_rng(0).integers(1000, 30000, (2, 12)),
    "attention_mask": (np.arange(12) < [[12], [7]]).astype(np.int64),
    "token_type_ids": np.zeros((2, 12), np.int64),
}


def test_minilm_quantised():
    path = published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    (found,), (expected,) = backend.prepare(path).run(SENTENCES), oracle(onnx.load(path), SENTENCES)
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.995  # A rounding may flip.


def test_minilm_from_onnx_runtimes_transformer_optimiser():
    from onnxruntime.transformers.optimizer import optimize_model

    path = published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = optimize_model(path, "bert", 12, 384, opt_level=0).model
    assert {"Attention", "SkipLayerNormalization"} <= {node.op_type for node in model.graph.node}
    feed = {
        info.name: SENTENCES[info.name].astype(
            onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        )
        for info in model.graph.input
    }
    assert_same(eagerly(model, feed), oracle(model, feed), 1e-3)


def test_piper_speaks():
    path = published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    inputs = {
        "input": np.arange(1, 9)[None],
        "input_lengths": np.int64([8]),
        "scales": floats(0, 1, 0),
    }
    assert_same(backend.prepare(path).run(inputs), oracle(onnx.load(path), inputs), 1e-3)
