"""One record per form of an operator. ONNX's node tests cover the newest opset, so these
lean to older opsets, uneven padding and the other paths that those leave out."""

from dataclasses import dataclass

import numpy as np

from tests.test_onnx.models import build, floats, ints, normal, positive


@dataclass
class Case:
    nodes: str
    opset: int
    inputs: dict
    """Run-time inputs. Gradients are checked for the floating-point ones."""
    constants: dict
    outputs: tuple
    differentiable: bool

    def model(self):
        return build(self.nodes, self.inputs, self.constants, self.outputs, self.opset)


CASES = {}


def case(name, opset, nodes, constants=None, outputs="y", differentiable=True, **inputs):
    CASES[name] = Case(nodes, opset, inputs, constants or {}, tuple(outputs), differentiable)


MATRIX, CUBE, IMAGE = normal(3, 4), normal(2, 3, 4), normal(1, 2, 5, 6)
NORM = {"s": positive(2), "b": normal(2)}
STATISTICS = {"m": normal(2, seed=1), "v": positive(2, seed=2)}

case(
    "arithmetic",
    7,
    "a = Mul(x, w) b = Div(a, p) c = Pow(p, w) y = Sub(b, c)",
    x=MATRIX,
    w=normal(4),
    p=positive(3, 1),
)
case("unary", 9, "a = Erf(x) b = Exp(a) c = Sqrt(b) d = Log(c) e = Abs(d) y = Atan(e)", x=MATRIX)
case(
    "variadic",
    8,
    "a = Max(x, w) b = Min(a, z) y = Mean(a, b, x)",
    x=MATRIX,
    w=normal(4),
    z=normal(3, 1),
)
case("clip-6", 7, "y = Clip<min=-0.5>(x)", x=MATRIX)
case("clip-by-data", 11, "y = Clip(x, , m)", x=MATRIX, m=np.array(0.3, np.float32))
case(
    "activations",
    10,
    "a = Elu<alpha=0.5>(x) b = Selu(a) c = LeakyRelu(b) d = Softsign(c) "
    "e = HardSigmoid(d) y = Softplus(e)",
    x=MATRIX,
)
case("prelu", 9, "y = PRelu(x, s)", x=CUBE, s=normal(3, 1))
case("softmax-flattens", 11, "y = Softmax(x) z = LogSoftmax<axis=0>(x)", outputs="yz", x=CUBE)
case("softmax-13", 13, "y = Softmax<axis=1>(x)", x=CUBE)
case("hardmax-flattens", 11, "y = Hardmax(x)", differentiable=False, x=CUBE)
case("slice-1", 9, "y = Slice<starts=[1, -3], ends=[99, -1], axes=[0, 2]>(x)", x=CUBE)
case(
    "slice-backwards",
    13,
    "y = Slice(x, s, e, a, t)",
    {"s": ints(-1, -9), "e": ints(-(2**63), -9), "a": ints(2, 1), "t": ints(-2, -1)},
    x=CUBE,
)
case("squeeze-1", 11, "a = Unsqueeze<axes=[-1, 0]>(x) y = Squeeze<axes=[0]>(a)", x=MATRIX)
case("split-2", 11, "y, z = Split<axis=-1, split=[1, 3]>(x)", outputs="yz", x=CUBE)
case("pad-2", 10, "y = Pad<pads=[1, 0, 0, -1], value=2.0>(x)", x=MATRIX)
case("pad-reflect", 10, 'y = Pad<pads=[1, 2, 0, 1], mode="reflect">(x)', x=MATRIX)
case(
    "pad-by-data",
    13,
    "y = Pad(x, p, v)",
    {"p": ints(1, 0, 0, 2)},
    x=MATRIX,
    v=np.array(2, np.float32),
)
case(
    "rearrange",
    13,
    "a = Tile(x, r) b = Transpose(a) c = Flatten<axis=2>(b) y = Concat<axis=1>(c, c)",
    {"r": ints(1, 2, 1)},
    x=CUBE,
)
case(
    "depth-space",
    9,
    "a = DepthToSpace<blocksize=2>(x) y = SpaceToDepth<blocksize=3>(a)",
    x=normal(1, 8, 3, 3),
)
case("trilu", 14, "y = Trilu<upper=0>(x, k)", x=CUBE, k=np.array(1))
case(
    "gather",
    11,
    "y = Gather(x, i) z = Gather<axis=1>(x, i)",
    outputs="yz",
    x=MATRIX,
    i=np.array([[0, -1], [2, 2]], np.int32),
)
case(
    "gather-elements",
    11,
    "y = GatherElements<axis=1>(x, i)",
    x=MATRIX,
    i=ints([0, -1], [2, 2], [1, 3]),
)
case("gather-nd", 12, "y = GatherND<batch_dims=1>(x, i)", x=CUBE, i=ints([[0], [-1]], [[2], [2]]))
case("scatter-9", 9, "y = Scatter<axis=1>(x, i, u)", x=MATRIX, i=ints([0, 3]), u=normal(1, 2))
case(
    "scatter-nd",
    16,
    'y = ScatterND<reduction="add">(x, i, u)',
    x=CUBE,
    i=ints([0, 1], [0, 1], [1, -1]),
    u=MATRIX,
)
case("reverse-sequence", 10, "y = ReverseSequence(x, n)", x=CUBE, n=ints(2, 1, 2))
case(
    "reduce-by-attribute",
    11,
    "a = ReduceL2<axes=[0]>(x) b = ReduceProd<axes=[-1], keepdims=0>(a) y = ReduceLogSumExp(b)",
    x=CUBE,
)
case(
    "reduce-by-input",
    18,
    "y = ReduceMax(x, a) z = ReduceMean<keepdims=0>(x, a)",
    {"a": ints(0, 2)},
    "yz",
    x=CUBE,
)
case("top-k-1", 9, "y, i = TopK<k=2>(x)", outputs="yi", x=MATRIX)
case("top-k-ties", 11, "y, i = TopK(x, k)", {"k": ints(3)}, "yi", False, x=floats(*[1, 2] * 20))
case("cumsum", 14, "y = CumSum<exclusive=1, reverse=1>(x, a)", {"a": np.array(1)}, x=MATRIX)
case(
    "gemm",
    9,
    "y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, b)",
    x=MATRIX,
    w=normal(2, 3),
    b=normal(2),
)
case("matmul", 9, "y = MatMul(x, w)", x=CUBE, w=normal(4))
case("einsum-det", 12, 'a = Einsum<equation="bij, bkj -> bik">(x, x) y = Det(a)', x=CUBE)
case(
    "conv-uneven",
    7,
    "y = Conv<pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2], group=2>(x, w, b)",
    x=IMAGE,
    w=normal(4, 1, 2, 2),
    b=normal(4),
)
case(
    "conv-same",
    11,
    'y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)',
    x=normal(1, 2, 7),
    w=normal(3, 2, 4),
)
case(
    "deconv-uneven",
    11,
    "y = ConvTranspose<pads=[1, 0, 0, 2], strides=[2, 2], output_padding=[1, 0]>(x, w, b)",
    x=normal(1, 2, 2, 3),
    w=normal(2, 1, 3, 3),
    b=normal(1),
)
case(
    "deconv-same",
    11,
    'y = ConvTranspose<auto_pad="SAME_LOWER", strides=[2]>(x, w)',
    x=normal(1, 2, 4),
    w=normal(2, 1, 3),
)
case(
    "col2im",
    18,
    "y = Col2Im<pads=[1, 0, 0, 0]>(x, i, b)",
    {"i": ints(2, 3), "b": ints(2, 2)},
    x=normal(1, 8, 4),
)
case(
    "max-pool",
    10,
    "y = MaxPool<kernel_shape=[3, 2], pads=[1, 1, 1, 1], strides=[2, 2], ceil_mode=1>(x)",
    x=IMAGE,
)
case(
    "max-pool-indices",
    10,
    "y, i = MaxPool<kernel_shape=[3, 2], pads=[2, 0, 1, 1], strides=[2, 2]>(x)",
    outputs="yi",
    x=IMAGE,
)
case(
    "average-pool-uneven",
    7,
    "y = AveragePool<kernel_shape=[3, 2], pads=[2, 0, 1, 1], strides=[2, 2]>(x)",
    x=IMAGE,
)
case(
    "average-pool-overhang",
    19,
    "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2], strides=[3, 2], "
    "ceil_mode=1, count_include_pad=1>(x)",
    x=IMAGE,
)
case(
    "other-pools",
    11,
    "y = LpPool<kernel_shape=[2, 2], p=3>(x) z = GlobalMaxPool(x) w = GlobalAveragePool(x)",
    outputs="yzw",
    x=IMAGE,
)
case("batch-norm", 9, "y = BatchNormalization(x, s, b, m, v)", STATISTICS, x=IMAGE, **NORM)
case(
    "batch-norm-per-position",
    7,
    "y = BatchNormalization<spatial=0>(x, s, s, m, v)",
    {"m": normal(3, 4), "v": positive(3, 4)},
    x=CUBE,
    s=MATRIX,
)
case(
    "batch-norm-training",
    15,
    "y, p, q = BatchNormalization<training_mode=1>(x, s, b, m, v)",
    STATISTICS,
    x=IMAGE,
    **NORM,
)
case("instance-norm", 7, "y = InstanceNormalization(x, s, b)", x=IMAGE, **NORM)
case("group-norm", 21, "y = GroupNormalization<num_groups=1>(x, s, b)", x=IMAGE, **NORM)
case("layer-norm", 17, "y = LayerNormalization<axis=1>(x, s, s)", x=CUBE, s=MATRIX)
case("lrn", 7, "y = LRN<size=3, alpha=0.5>(x)", x=normal(1, 4, 2, 2))
case(
    "cross-entropy",
    13,
    "y = SoftmaxCrossEntropyLoss<ignore_index=1>(x, t, w)",
    {"w": positive(3)},
    x=CUBE,
    t=ints([0, 1, 2, 2], [1, 0, 0, 2]),
)
case("upsample-7", 7, 'y = Upsample<scales=[1.0, 1.0, 2.0, 1.5], mode="linear">(x)', x=IMAGE)
case("resize-10", 10, "y = Resize(x, s)", {"s": floats(1, 1, 0.7, 1.7)}, x=IMAGE)
case("resize-repeat", 13, "y = Resize(x, , s)", {"s": floats(1, 1, 2, 3)}, x=IMAGE)
case("resize-linear", 13, 'y = Resize<mode="linear">(x, , , s)', {"s": ints(1, 2, 7, 4)}, x=IMAGE)
case("resize-cubic", 13, 'y = Resize<mode="cubic">(x, , , s)', {"s": ints(1, 2, 7, 4)}, x=IMAGE)
case("grid-sample", 16, "y = GridSample(x, g)", x=IMAGE, g=normal(1, 2, 3, 2) / 2)
case(
    "roi-align",
    16,
    "y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, r, i)",
    {"r": floats([0.5, 1, 4, 3.5])},
    x=IMAGE,
    i=ints(0),
)
for mode in ("avg", "max"):
    case(
        f"roi-align-adaptive-{mode}",
        10,
        f'y = RoiAlign<output_height=2, output_width=1, mode="{mode}">(x, r, i)',
        {"r": floats([0.5, 1, 4, 3.5], [-2, -3, 1, 7], [1, 0, 4.5, 2.5])},
        differentiable=mode == "avg",
        x=normal(2, 2, 5, 6),
        i=ints(1, 0, 0),
    )
case(
    "max-roi-pool",
    9,
    "y = MaxRoiPool<pooled_shape=[2, 3]>(x, r)",
    {"r": floats([0, 0.6, 1, 4, 3.5], [0, 2, 2, 9, 9])},
    x=IMAGE,
)
case("dft", 17, "y = DFT<onesided=1>(x)", x=normal(2, 6, 1))
case(
    "attention",
    23,
    "y = Attention<is_causal=1>(q, k, k)",
    q=normal(1, 2, 3, 4),
    k=normal(1, 1, 3, 4),
)
case("function-body", 13, "y = MeanVarianceNormalization(x)", x=IMAGE)

LENGTHS = np.array([3, 2], np.int32)
for name, gates, attributes, outputs in [
    ("RNN", 1, 'activations=["LeakyRelu", "Tanh"], activation_alpha=[0.3]', "yh"),
    ("GRU", 3, "linear_before_reset=1", "yh"),
    ("LSTM", 4, "clip=0.8", "yhc"),
]:
    case(
        name.lower(),
        7,
        f'{", ".join(outputs)} = {name}<hidden_size=2, direction="bidirectional", {attributes}>'
        "(x, w, r, b, n, s)",
        outputs=outputs,
        x=normal(3, 2, 1),
        w=normal(2, 2 * gates, 1),
        r=normal(2, 2 * gates, 2),
        b=normal(2, 4 * gates),
        n=LENGTHS,
        s=normal(2, 2, 2),
    )
