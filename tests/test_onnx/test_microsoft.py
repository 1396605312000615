"""ONNX Runtime's own operators, one by one and as its optimiser and quantiser write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from torch import nn

import tremula.onnx
from tests.test_onnx.models import (
    assert_same,
    build,
    eagerly,
    execute,
    normal,
    oracle,
    positive,
    run,
)
from tests.test_onnx.test_models import export
from tremula.kernels import choice
from tremula.onnx import ModelError, backend
from tremula.plan import Plan, Tuning

MS = "com.microsoft"
UINT4, INT4 = map(helper.tensor_dtype_to_np_dtype, (onnx.TensorProto.UINT4, onnx.TensorProto.INT4))


def whole(dtype, high, *shape, low=0):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def int32(*values):
    return np.array(values, np.int32)


def case(text, outputs="y", constants="", **tensors):
    """``constants`` names the tensors that are initializers."""
    tensors = {name: np.asarray(tensor) for name, tensor in tensors.items()}
    weights = {name: tensors.pop(name) for name in constants.split()}
    operator = text if text.startswith(("Simplified", "LayerNorm")) else f"{MS}.{text}"
    names = [name for name in outputs.replace(",", " ").split() if name != '""']
    model = build(f"{outputs} = {operator}", tensors, weights, names, opset=14, domains=[MS])
    return pytest.param(model, tensors, id=text[:60])


X, G, B = normal(2, 3, 16), positive(16), normal(16, seed=1)
QKV = {"x": X, "w": normal(16, 48) / 4, "b": normal(48)}
PADDING = np.int32([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1]])
ANGLES = {"cos": np.cos(normal(12, 8)), "sin": np.sin(normal(12, 8))}
BYTES, SCALE, ZERO = whole(np.uint8, 256, 2, 3, 4, 4), np.float32(0.037), np.uint8(120)
REQUANTIZED = {"x": BYTES, "s": SCALE, "z": ZERO, "t": np.float32(0.0213), "u": np.uint8(99)}
SMALL = {"w": whole(np.int8, 64, 16, 48, low=-64), "t": positive(48) / 200, "b": normal(48)}


def grouped(settings, steps, cached, last, total, more="", **tensors):
    return case(
        f"GroupQueryAttention<num_heads=4, kv_num_heads=2{settings}>(q, k, v, pk, pv, n, t{more})",
        "y, key, value",
        "t",
        q=normal(len(last), steps, 64),
        **{name: normal(len(last), steps, 32, seed=i) for i, name in enumerate("kv")},
        **{f"p{name}": normal(len(last), 2, cached, 16, seed=i) for i, name in enumerate("kv")},
        n=int32(*last),
        t=np.int32(total),
        **tensors,
    )


def n_bits(bits, depth, more="", **tensors):
    blocks = -(-depth // 16)
    return case(
        f"MatMulNBits<K={depth}, N=5, bits={bits}, block_size=16>(x, w, s{more})",
        constants=" ".join(["w", "s", *tensors]),
        x=normal(2, 3, depth),
        w=whole(np.uint8, 256, 5, blocks, 2 * bits),
        s=positive(5 * blocks) / 2**bits,
        **tensors,
    )


# fmt: off
CASES = [
    case("SimplifiedLayerNormalization<epsilon=0.1>(x, g)", x=X, g=G),
    case("LayerNormalization<axis=-1>(x, g, b)", x=X, g=G, b=B),
    case("SkipLayerNormalization(x, s, g, b, g)", 'y, "", "", z', x=X, s=X[:1] * 2, g=G, b=B),
    case("SkipSimplifiedLayerNormalization<epsilon=0.1>(x, x, g, b)", 'y, "", "", z',
         x=X, g=G, b=B),
    case("EmbedLayerNormalization(i, j, w, p, p, g, b, m)", "y, n, z", "w p g b",
         i=whole(np.int32, 9, 2, 5), j=PADDING, w=normal(9, 16), p=normal(7, 16), g=G, b=B,
         m=np.int32([[1, 1, 1, 0, 0], [1] * 5])),
    case('EmbedLayerNormalization(i, "", w, w, "", g, b, "", j)', "y, n", "w g b",
         i=whole(np.int32, 9, 2, 5), j=PADDING, w=normal(9, 16), g=G, b=B),
    case("Gelu(x)", x=X),
    case("BiasGelu(x, b)", x=X, b=B),
    case("FastGelu(x, b)", x=X, b=B),
    case("QuickGelu(x)", x=X),
    case("QuickGelu<alpha=1.0>(x)", x=X),
    case("FusedMatMul<alpha=0.5, transB=1>(x, x)", x=X),
    case("FusedMatMul<transA=1, transBatchA=1>(x, w)", x=X, w=normal(3, 2, 4)),
    case('FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, x)', x=X[0]),
    case('FusedConv<activation="Clip", activation_params=[0.0, 2.0], pads=[1,1,1,1]>(x, w, b, x)',
         x=normal(2, 3, 5, 5), w=normal(3, 3, 3, 3), b=normal(3)),
    case("RotaryEmbedding(x, p, cos, sin)", x=normal(2, 3, 32), p=np.int64([4]), **ANGLES),
    case("RotaryEmbedding<interleaved=1>(x, p, cos, sin)", x=normal(2, 4, 3, 16),
         p=whole(np.int64, 12, 2, 3), **ANGLES),
    case("RotaryEmbedding<num_heads=2, rotary_embedding_dim=16>(x, p, cos, sin)",
         x=normal(2, 3, 48), p=whole(np.int64, 12, 2, 3), **ANGLES),
    case("Attention<num_heads=2>(x, w, b)", **QKV),
    case("Attention<num_heads=2, scale=0.2>(x, w, b, m)", **QKV, m=int32(2, 3)),
    case("Attention<num_heads=2>(x, w, b, m)", **QKV, m=int32(2, 3, 0, 1)),
    case('Attention<num_heads=2, qkv_hidden_sizes=[12, 12, 24]>(x, w, b, m, "", a)', **QKV,
         m=np.int32(normal(2, 3, 3) > -0.5) | np.eye(3, dtype=np.int32), a=normal(1, 2, 3, 3)),
    case("Attention<num_heads=2, unidirectional=1>(x, w, b)", **QKV),
    case("Attention<num_heads=2, unidirectional=1>(x, w, b, m, p)", "y, z", **QKV, m=PADDING,
         p=normal(2, 2, 2, 2, 8)),
    case("MultiHeadAttention<num_heads=2>(x, k, v, b, m)", x=X, k=normal(2, 5, 16),
         v=normal(2, 5, 8), b=normal(40), m=PADDING),
    case("MultiHeadAttention<num_heads=2>(x, k, k)", x=X, k=normal(2, 2, 5, 8)),
    case('MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, b, "", a, p, p)', "y, k, v",
         x=X, b=normal(48), a=normal(2, 2, 3, 5), p=normal(2, 2, 2, 8)),
    grouped("", 5, 0, [4, 4], 5),
    grouped(", scale=0.1", 1, 5, [5, 5], 6),
    grouped(", do_rotary=1", 1, 9, [9, 9], 10, ", cos, sin", **ANGLES),
    grouped(", do_rotary=1, rotary_interleaved=1", 1, 1, [1], 2, ", cos, sin", **ANGLES),
    case('GroupQueryAttention<num_heads=3, kv_num_heads=1, do_rotary=1>(q,"","",a,b,n,t,c,s)',
         "y, k, v", "t", q=normal(2, 1, 400), a=normal(2, 1, 37, 80), b=positive(2, 1, 37, 80),
         n=int32(37, 37), t=np.int32(38), c=np.cos(normal(40, 16)), s=np.sin(normal(40, 16))),
    grouped(", do_rotary=1", 1, 5, [3, 5], 6, ", cos, sin", **ANGLES),
    grouped(", do_rotary=1, rotary_interleaved=1", 3, 4, [6], 7, ", cos, sin", **ANGLES),
    grouped(", local_window_size=2", 5, 0, [4], 5),
    grouped(", local_window_size=3", 1, 8, [5], 6),
    grouped(", softcap=0.5", 4, 0, [3], 4),
    grouped(", smooth_softmax=1", 4, 0, [3], 4),
    grouped(", do_rotary=1", 1, 3, [3], 4, ", cos, sin, p, a, h", **ANGLES, p=np.int64([[9]]),
            a=normal(1, 4, 1, 4), h=normal(4)),
    case('GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, "", "", "", "", n, t)', "y, k, v",
         "t", q=normal(2, 3, 64), n=int32(2, 2), t=np.int32(3)),
    n_bits(4, 32),
    n_bits(4, 40, ', z, "", b', z=whole(np.uint8, 256, 10), b=normal(5)),
    n_bits(4, 32, ", z", z=positive(10) * 4),
    n_bits(4, 32, ', "", g', g=whole(np.int32, 2, 32)),
    n_bits(8, 32, ", z", z=whole(np.uint8, 256, 10)),
    n_bits(2, 64),
    *(
        case(f"MatMulBnb4<K=16, N=5, block_size=32, quant_type={kind}>(x, w, s)", constants="w s",
             x=X, w=whole(np.uint8, 256, 40), s=positive(3))
        for kind in (0, 1)
    ),
    *(
        case('DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional">'
             '(x, w, r, b, "", "", "", "", s, z, s, z)', "y, h, c", "w r s z",
             x=normal(steps, 2, 3), w=whole(np.int8, 64, 2, 3, 16, low=-64), b=normal(2, 32),
             r=whole(np.int8, 64, 2, 4, 16, low=-64), s=positive(*shape) / 99,
             z=np.zeros(shape, np.int8))
        for steps, shape in [(3, (2,)), (18, (2, 16))]
    ),
    *(
        case(f"GatherBlockQuantized<block_size=16>(w, i, s{', z' * len(zeros)})", "y",
             " ".join(["w s", *zeros]), w=table, i=np.int64([[0, 4], [-1, 2]]),
             s=positive(5, 2), **zeros)
        for table, zeros in [
            (whole(UINT4, 16, 5, 32), {}),
            (whole(INT4, 8, 5, 32, low=-8), {"z": whole(INT4, 8, 5, 2, low=-8)}),
            (whole(np.uint8, 256, 5, 16), {}),
            (whole(np.uint8, 256, 5, 16), {"z": whole(np.uint8, 256, 5, 1)}),
        ]
    ),
    case('DynamicQuantizeMatMul(x, w, t, "", b)', constants="w t", x=X, **SMALL),
    case('MatMulIntegerToFloat(x, w, s, t, z, "", b)', constants="w t",
         x=BYTES.reshape(2, 3, 16), s=SCALE, z=ZERO, **SMALL),
    case("QAttention<num_heads=2>(x, w, b, s, t, m, z)", constants="w t",
         x=BYTES.reshape(2, 3, 16), s=SCALE / 8, z=ZERO, m=int32(2, 3), **SMALL),
    case("QGemm<alpha=0.5>(x, s, z, w, t, v, c)", constants="w t v", x=BYTES.reshape(6, 16),
         s=SCALE, z=ZERO, w=SMALL["w"], t=SMALL["t"], v=np.zeros(48, np.int8),
         c=whole(np.int32, 999, 48)),
    case("QEmbedLayerNormalization(i, j, w, w, w, g, g, m, s, t, s, t, s, z, u, u, u, z)", "y, n",
         "w g s t z u", i=whole(np.int32, 6, 2, 5), j=PADDING, w=BYTES.reshape(6, 16),
         g=BYTES[0, 0].ravel(), m=np.int32([[1, 1, 1, 0, 0], [1] * 5]),
         **{name: REQUANTIZED[name] for name in "stzu"}),
    case("QLinearAdd(x, s, z, x, t, u, s, u)", **REQUANTIZED),
    case("QLinearMul(x, s, z, x, t, u, s, u)", **REQUANTIZED),
    case("QLinearConcat<axis=1>(s, u, x, s, z, x, t, u)", **REQUANTIZED),
    case("QLinearSigmoid(x, s, z, t, u)", **REQUANTIZED),
    case("QLinearLeakyRelu<alpha=0.2>(x, s, z, t, u)", **REQUANTIZED),
    case("QLinearSoftmax<axis=1, opset=13>(x, s, z, t, u)", constants="s z t u",
         **REQUANTIZED | {"t": np.float32(1 / 256), "u": np.uint8(0)}),
    case("QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, u)", **REQUANTIZED),
    case("QLinearAveragePool<kernel_shape=[2, 2]>(x, s, z, t, u)", **REQUANTIZED),
    case("DequantizeLinear(x, s, z)", x=BYTES, s=SCALE, z=ZERO),
    case("QuantizeLinear(x, s, z)", x=X, s=SCALE, z=ZERO),
]
# fmt: on


@pytest.mark.parametrize(("model", "inputs"), CASES)
def test_operators_match_onnx_runtime(model, inputs):
    expected = oracle(model, inputs)
    served = backend.prepare(model).run(inputs)
    for results in (eagerly(model, inputs), served, run(model, inputs)):
        if expected[0].dtype == np.uint8:  # A half may round either way.
            assert results[0].dtype == np.uint8
            np.testing.assert_allclose(results[0].astype(int), expected[0].astype(int), atol=1)
        else:
            assert_same(results, expected, tolerance=2e-4)


def test_operators_that_onnx_runtime_has_only_for_a_gpu():
    x, g, b = (torch.tensor(item) for item in (normal(2, 3, 3, 16), G, B))
    nodes = f"""y = {MS}.GroupNorm<groups=4, activation=1>(x, g, b)
        z = {MS}.BiasSplitGelu(x, b) w = {MS}.BiasAdd(x, b, x)"""
    model = build(nodes, {"x": x.numpy()}, {"g": G, "b": B}, "yzw", domains=[MS])
    normalised = F.silu(F.group_norm(x.permute(0, 3, 1, 2), 4, g, b)).permute(0, 2, 3, 1)
    expected = normalised, (x + b)[..., :8] * F.gelu((x + b)[..., 8:]), 2 * x + b
    torch.testing.assert_close(tuple(tremula.onnx.load(model)(x)), expected)


def test_forms_that_are_not_supported_are_all_named():
    nodes = f"""a = {MS}.Attention<num_heads=2, do_rotary=1>(x, w, b)
        c = {MS}.QuickGelu<beta=1.0>(a) d = {MS}.BiasAdd(c) y = {MS}.BeamSearch(d)"""
    message = r"(?s)BeamSearch.*do_rotary=1 is not supported, only 0.*'beta' is not supported"
    message += ".*BiasAdd .* cannot take 1 inputs"
    with pytest.raises(ModelError, match=message):
        tremula.onnx.load(build(nodes, QKV, domains=[MS]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))
        self.wide, self.norm = nn.Linear(4, 32), nn.LayerNorm(32)
        self.inner, self.last = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        x = self.convolutions[1](self.convolutions[0](x).relu()) + x
        y = self.wide(torch.cat([x, x.sigmoid()], 2).flatten(2).transpose(1, 2))
        y = self.norm(y + F.gelu(self.inner(y)))
        return F.silu(self.last(y.mean(1)))


def optimise(source, target, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def quantise(form):
    def convert(source, target, inputs):
        from onnxruntime import quantization as q

        types = {"activation_type": q.QuantType.QUInt8, "weight_type": q.QuantType.QUInt8}
        if form == "dynamic":
            return q.quantize_dynamic(source, target, weight_type=q.QuantType.QUInt8)
        batches = iter([inputs])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        return q.quantize_static(source, target, reader, q.QuantFormat[form], **types)

    return convert


@pytest.mark.parametrize(
    ("convert", "operator", "tolerance"),
    [
        (optimise, "FusedConv", 1e-5),
        (quantise("dynamic"), "MatMulInteger", 0.02),
        (quantise("QDQ"), "DequantizeLinear", 0.02),
        (quantise("QOperator"), "QLinearAdd", 0.02),
    ],
)
def test_files_from_onnx_runtimes_tools(tmp_path, convert, operator, tolerance):
    torch.manual_seed(0)
    inputs, source, target = {"x": normal(3, 4, 5, 5)}, tmp_path / "a.onnx", tmp_path / "b.onnx"
    onnx.save(export(Block(), torch.zeros(1, 4, 5, 5)), source)
    convert(source, target, inputs)
    model = onnx.load(target)
    assert operator in {node.op_type for node in model.graph.node}
    (expected,) = oracle(model, inputs)
    for (found,) in (eagerly(model, inputs), run(model, inputs)):
        np.testing.assert_allclose(found, expected, atol=tolerance * abs(expected).max())


def quantised_network():
    """An adapter, followed by frozen layers of 4 bits and beside one of 8."""
    nodes = f"""e = {MS}.GatherBlockQuantized<block_size=16>(table, i, scales) a = MatMul(e, w)
        b = {MS}.MatMulNBits<K=64, N=64, block_size=16>(a, blocks, scales)
        c = {MS}.DynamicQuantizeMatMul(e, bytes, step) y = Mul(b, c)"""
    weights = {"table": whole(np.uint8, 256, 64, 32), "scales": positive(64, 4) / 40}
    weights |= {"bytes": whole(np.int8, 64, 64, 64, low=-64), "step": np.float32(0.01)}
    weights["blocks"] = weights["table"].reshape(64, 4, 8)
    inputs = {"i": np.int64([[3, 5, 60]])}
    return build(nodes, inputs, weights | {"w": normal(64, 64) / 8}, domains=[MS]), inputs


def test_quantised_weights_are_not_kept_widened():
    model, inputs = quantised_network()
    graph = tremula.onnx.lower(model, state=["w"])
    kept = [x for step in graph.steps for x in step.operands() if x.static]
    assert max(x.tensor.nbytes for x in kept) == 64 * 64
    assert_same(run(model, inputs), oracle(model, inputs))


@pytest.mark.parametrize("kernels", [True, False])
def test_a_built_graph_takes_quantised_products_from_the_registry(kernels, monkeypatch):
    monkeypatch.setattr(choice, "_LEAST_TOTAL_SAVING", 0)
    model, inputs = quantised_network()
    imported = tremula.onnx.import_model(model)
    plan = Plan(tuning=Tuning(backend="direct", kernels=kernels))
    executable, (y,) = execute(imported.program, imported.state, inputs, plan)
    assert executable.summary().kernels.get("quantised product", 0) == 2 * kernels
    assert_same([y.reshape(1, 3, 64).numpy()], oracle(model, inputs))


def test_an_adapter_trains_through_quantised_layers():
    model, inputs = quantised_network()
    compiled, eager = tremula.onnx.load(model), tremula.onnx.load(model)
    assert [name for name, _ in eager.named_parameters()] == ["w"]
    i = torch.tensor(inputs["i"])
    tremula.compile(lambda i: compiled(i).sum(), torch.optim.SGD([compiled.w], 1), strict=True)(i)
    (before := eager(i).sum()).backward()
    torch.testing.assert_close(compiled.w, eager.w - eager.w.grad, atol=1e-4, rtol=1e-4)
    # The result is linear in the adapter.
    torch.testing.assert_close((eager.w * eager.w.grad).sum(), before, atol=1e-3, rtol=1e-4)


def test_gradients_stop_at_a_quantised_activation():
    nodes = f"""a = Add(x, c) p = {MS}.DynamicQuantizeMatMul(a, w, t, "", b)
        q = MatMul(a, v) y = Add(p, q)"""
    weights = {"c": B, "v": normal(16, 48), **SMALL}
    model = build(nodes, {"x": X}, weights, domains=[MS])
    assert set(tremula.onnx.load(model).paths) == {"b", "v"}
    module = tremula.onnx.load(model, trainable=["c"])
    module(torch.tensor(X)).sum().backward()
    assert_same([module.c.grad.numpy()], [6 * weights["v"].sum(1)])
