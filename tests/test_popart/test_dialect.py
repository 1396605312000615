"""PopART's own operators, and its departures from ONNX, against eager PyTorch and NumPy."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popart
from popart import ReductionType, ScatterReduction
from popart._builder.graphcore_opset import METHODS
from popart._dialect.table import OPERATORS
from tests.test_onnx.models import floats, normal, positive

GRADIENT = "Gradient___"


def indices(*values, dtype=np.int32):
    return np.array(values, dtype)


def run(builder, feeds, anchors, loss=None, steps=1, replicas=1, **settings):
    """Returns the anchors' arrays, and the session."""
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = replicas > 1, replicas
    for name, value in settings.items():
        setattr(options, name, value)
    flow = popart.DataFlow(steps, {name: popart.AnchorReturnType("All") for name in anchors})
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": replicas})
    common = {"dataFlow": flow, "deviceInfo": device, "userOptions": options}
    if loss is None:
        session = popart.InferenceSession(builder.getModelProto(), **common)
    else:
        optimizer = popart.ConstSGD(0.1)
        session = popart.TrainingSession(
            builder.getModelProto(), loss=loss, optimizer=optimizer, **common
        )
    session.prepareDevice()
    session.weightsFromHost()
    arrays = session.initAnchorArrays()
    session.run(popart.PyStepIO(feeds, arrays))
    return [arrays[name] for name in anchors], session


@dataclass
class Case:
    method: str
    arrays: list
    settings: dict
    reference: Any
    """Takes tensors, with integers as int64. Returns the outputs to compare, or the first."""
    differentiable: bool

    def build(self, weights=False):
        builder, feeds, names = popart.Builder(), {}, []
        for array in self.arrays:
            if weights and array.dtype == np.float32:
                names.append(builder.addInitializedInputTensor(array))
            else:
                names.append(builder.addInputTensor(popart.TensorInfo(array)))
                feeds[names[-1]] = array
        if callable(self.method):
            outputs = self.method(builder, names)
        else:
            outputs = getattr(builder.aiGraphcore, self.method)(names, **self.settings)
        return builder, feeds, names, [outputs] if isinstance(outputs, str) else outputs

    def expected(self):
        tensors = [
            torch.tensor(x, requires_grad=True) if x.dtype == np.float32 else torch.tensor(x).long()
            for x in self.arrays
        ]
        results = self.reference(*tensors)
        return tensors, [results] if isinstance(results, torch.Tensor) else list(results)


CASES = {}


def case(method, arrays, reference, label="", differentiable=True, **settings):
    name = (method if isinstance(method, str) else "") + label
    assert name not in CASES
    CASES[name] = Case(method, arrays, settings, reference, differentiable)


def exact(method, arrays, reference, label="", **settings):
    case(method, arrays, reference, label, differentiable=False, **settings)


MATRIX, CUBE, IMAGE = normal(3, 4), normal(2, 5, 3), normal(2, 4, 3, 3)
HALVES = floats(-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5)
BITS = indices(0, 5, 12, -7), indices(3, 5, -1, 9)

case("expm1", [MATRIX], torch.expm1)
case("log1p", [positive(3, 4)], torch.log1p)
case("gelu", [MATRIX], lambda x: F.gelu(x, approximate="tanh"))
case("geluerf", [MATRIX], F.gelu)
case("swish", [MATRIX], lambda x: x * x.sigmoid())
case("nop", [MATRIX], lambda x: x * 1)
case("tensorremap", [MATRIX], lambda x: x * 1)
case("scale", [MATRIX], lambda x: x * -1.5, scale=-1.5)
case("scaledadd", [MATRIX, normal(4)], lambda a, b: 2 * a + 3 * b, scale0=2, scale1=3)
case("atan2", [MATRIX, normal(4)], torch.atan2)
case("fmod", [MATRIX * 3, normal(4)], torch.fmod)
case("remainder", [MATRIX * 3, normal(4)], torch.remainder)
exact("round", [HALVES], lambda _: torch.tensor([-3.0, -2, -1, 0, 1, 2, 3]))
exact("nearbyint", [HALVES], lambda _: torch.tensor([-2.0, -2, 0, 0, 0, 2, 2]))
exact("bitwisenot", BITS[:1], lambda a: ~a)
exact("bitwiseand", BITS, lambda a, b: a & b)
exact("bitwiseor", BITS, lambda a, b: a | b)
exact("bitwisexor", BITS, lambda a, b: a ^ b)
exact("bitwisexnor", BITS, lambda a, b: ~(a ^ b))
exact(
    "incrementmod", [indices(0, 4, dtype=np.uint32)], lambda a: (a + 3) % 5, increment=3, modulus=5
)
exact("bucketize", [floats(0, 1, 3), floats(0, 2)], lambda *_: torch.tensor([1, 1, 2]), right=1)
exact(
    "normalize_image",
    [normal(1, 2, 2, 3), normal(3), positive(3)],
    lambda x, offsets, scales: F.pad((x * 0.5 - offsets) * scales, (0, 1)),
    scale=0.5,
)
case(
    lambda b, x: b.aiOnnx.mul([x[0], b.aiGraphcore.detach(x)]),
    [MATRIX],
    lambda x: x * x.detach(),
    "detach",
)

case("reverse", [CUBE], lambda x: x.flip(0, 2), dimensions=[2, 0])
case("subsample", [CUBE], lambda x: x[:, ::2, ::3], strides=[1, 2, 3])
case("slice", [CUBE], lambda x: x[:, 1:-1], starts=[1], ends=[-1], axes=[1])
case("depthtospace", [IMAGE], lambda x: F.pixel_shuffle(x, 2), blocksize=2, mode="CRD")
case(lambda b, x: b.aiGraphcore.reshape(x[0], [5, -1]), [CUBE], lambda x: x.view(5, 6), "reshape")
case(
    lambda b, x: b.aiOnnx.add(
        [x[0], b.aiGraphcore.init([2, 1, 1], popart.DataType.FLOAT, popart.InitType.Zero)]
    ),
    [MATRIX],
    lambda x: x.expand(2, 3, 4),
    "init",
)


def assigned(x, where, values):
    x = x.clone()
    x[where] = values
    return x


WINDOW, INSIDE = {"axes": [1, 2], "sizes": [3, 2]}, np.s_[:, 2:5, 1:3]
STARTS, PART = indices(2, 1, dtype=np.uint32), normal(2, 3, 2)
case("dynamicslice", [CUBE, STARTS], lambda x, _: x[INSIDE], **WINDOW)
case("dynamiczero", [CUBE, STARTS], lambda x, _: assigned(x, INSIDE, 0), **WINDOW)
case("dynamicupdate", [CUBE, STARTS, PART], lambda x, _, y: assigned(x, INSIDE, y), **WINDOW)
case(
    "dynamicadd", [CUBE, STARTS, PART], lambda x, _, y: assigned(x, INSIDE, x[INSIDE] + y), **WINDOW
)
case(
    "dynamicupdate",
    [MATRIX, indices(1), normal(4)],
    lambda x, _, y: assigned(x, 1, y),
    "-row",
    axes=[0],
    sizes=[1],
)
case(
    "sequenceslice",
    [normal(6, 2), normal(5, 2), indices(2, 0, 1), indices(4, 0, 1), indices(0, 3, 3)],
    lambda source, target, *_: assigned(target, [0, 1, 3], source[[4, 5, 1]]),
)


def packed_block(builder, names):
    body = builder.createSubgraphBuilder()
    x = body.addUntypedInputTensor()
    body.addOutputTensor(body.aiOnnx.mul([x, body.aiOnnx.reducesum([x], axes=[1])]))
    return builder.aiGraphcore.packedDataBlock([*names, *names[1:]], [3], 8, 2, body)


case(
    packed_block,
    [normal(7, 2), indices(0, 1, 4, 6), indices(1, 3, 2, 1)],
    lambda x, *_: F.pad(torch.cat([s * s.sum(0) for s in x.split([1, 3, 2, 1])]), (0, 0, 0, 1)),
    "packedDataBlock",
)


def called_twice(builder, names):
    body = builder.createSubgraphBuilder()
    body.addOutputTensor(body.aiOnnx.mul([body.addUntypedInputTensor(), names[1]]))
    return builder.aiGraphcore.call(builder.aiGraphcore.call(names[:1], 1, body), 1, body)


case(called_twice, [MATRIX, normal(4)], lambda x, w: x * w * w, "call")


def branches(builder, names):
    bodies = [builder.createSubgraphBuilder() for _ in range(2)]
    x = builder.aiOnnx.neg(names[:1])
    for body, method in zip(bodies, ("exp", "sin"), strict=True):
        body.addInputTensorFromParentGraph(x)
        body.addOutputTensor(getattr(body.aiOnnx, method)([x]))
    return builder.aiOnnx.logical_if(names[1:], 1, *bodies)


case(branches, [MATRIX, np.array(True)], lambda x, _: (-x).sin(), "if")


def doubled_columns(builder, names):
    body = builder.createSubgraphBuilder()
    x = body.addUntypedInputTensor()
    body.addOutputTensor(body.aiOnnx.concat([x, x], 1))
    return builder.aiOnnx.scan(names, 1, body, 1, scan_input_axes=[-1], scan_output_axes=[1])


case(doubled_columns, [MATRIX], lambda x: x.repeat_interleave(2, 1), "scan")

ROWS = indices(0, 3, 0, 3, 1)
for kind, name, empty in [
    ("Sum", "sum", 0),
    ("Max", "amax", 0),
    ("Min", "amin", 0),
    ("Mul", "prod", 1),
]:
    settings = {"axis_size": 4, "axis": 1, "reduction": ScatterReduction[kind]}

    def scattered(x, rows, initial=None, name=name, empty=empty):
        base = torch.full((2, 4, 3), float(empty)) if initial is None else initial
        rows = rows.view(-1, 5, 1).expand_as(x)
        return base.scatter_reduce(1, rows, x, name, include_self=initial is not None)

    case("scatterreduce", [CUBE, ROWS], scattered, kind, **settings)
    grouped = [CUBE, np.stack([ROWS, 3 - ROWS]), normal(2, 4, 3)]
    case("groupedscatterreduce", grouped, scattered, kind, group_size=2, **settings)
case(
    "scatterreduce",
    [MATRIX, indices([4, 0], [1, 2]), normal(3, 5)],
    lambda x, columns, initial: initial.scatter(1, columns, x[:2, :2]),
    "-partly",
    axis_size=5,
    reduction=ScatterReduction.NoReduction,
    enable_index_broadcast=0,
)
case(
    "scatterreduce",
    [normal(3, 16, 7), indices(1, 0, 1), normal(2, 17, 7)],
    lambda x, rows, initial: initial.index_add(0, rows, F.pad(x, (0, 0, 0, 1))),
    "-into-longer-rows",
    axis_size=2,
    axis=0,
)
case(
    lambda b, x: b.customOp("LeakyRelu", 1, "custom.ops", x, {"alpha": 0.3}),
    [MATRIX],
    lambda x: torch.maximum(x, 0.3 * x),
    "tutorial",
)
case(
    "groupedgather",
    [CUBE, indices([0, 2], [1, 1])],
    lambda x, picks: torch.stack([part[:, pick] for part, pick in zip(x, picks, strict=True)]),
    axis=2,
    group_size=2,
)
case("sort", [CUBE], lambda x: x.sort(1, descending=True), axis=1, descending=1)
case(
    "reducemedian",
    [CUBE],
    lambda x: x.transpose(0, 1).flatten(1).median(1),
    axes=[0, 2],
    keepdims=0,
)

SCORES, LABELS = normal(4, 3), indices(0, 2, 1, 2)
case("identityloss", [MATRIX], torch.sum, reduction=ReductionType.Sum)
case("l1loss", [MATRIX], lambda x: x.abs().mean() * 0.3, **{"lambda": 0.3})
case("nllloss", [positive(4, 3), LABELS], lambda p, t: F.nll_loss(p.log(), t))
case(
    "nllloss",
    [SCORES, LABELS],
    lambda x, t: F.nll_loss(x, t, ignore_index=2),
    "-logarithms",
    ignoreIndex=2,
    inputIsLogProbability=True,
)
case(
    lambda b, x: b.aiGraphcore.nllloss([b.aiOnnx.softmax(x[:1]), x[1]], ReductionType.NoReduction),
    [SCORES, LABELS],
    lambda x, t: F.cross_entropy(x, t, reduction="none"),
    "nllloss-softmax",
)
case(
    lambda b, x: b.aiGraphcore.ctcloss([b.aiOnnx.logsoftmax(x[:1], axis=2), *x[1:]], blank=1),
    [normal(6, 2, 4), indices([2, 2, 3], [0, 3, 0]), indices(6, 4), indices(3, 2)],
    lambda x, *rest: F.ctc_loss(x.log_softmax(2), *rest, blank=1),
    "ctcloss",
)

AFFINE = [positive(4), normal(4)]
case("groupnormalization", [IMAGE, *AFFINE], lambda x, *a: F.group_norm(x, 2, *a), num_groups=2)
case(
    lambda b, x: b.aiGraphcore.batchnormalization(
        [*x, b.aiOnnx.constant(normal(4)), b.aiOnnx.constant(positive(4))], 5
    ),
    [IMAGE, *AFFINE],
    lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True),
    "batchnormalization",
)


def lstm(x, weights, biases, state):
    (hidden, memory), outputs = state, []
    for step in x:
        keep, write, new, read = torch.cat([step, hidden], 1) @ weights + biases[:, None]
        memory = keep.sigmoid() * memory + write.sigmoid() * new.tanh()
        outputs.append(hidden := read.sigmoid() * memory.tanh())
    return torch.stack(outputs), memory


RECURRENT = [normal(3, 2, 1), normal(4, 3, 2), normal(4, 2), normal(2, 2, 2)]
case("lstm", RECURRENT, lstm)
case("lstm", RECURRENT, lambda *x: lstm(*x)[0][-1], "-last", outputFullSequence=0)


def convolutions(x, w, b, line, kernel):
    spread = assigned(torch.zeros(1, 1, 7), np.s_[..., ::2], line)
    second = F.pad(F.conv1d(spread, kernel), (1, 0))
    return second, F.conv2d(x, w, b, stride=2, padding=(1, 0), groups=2)


case(
    lambda b, x: b.aiGraphcore.multiconv(
        [x[3:], x[:3]],
        inDilations=[[2], [1, 1]],
        pads=[[0, 0], [1, 0, 1, 0]],
        outPads=[[1, 0], [0] * 4],
        strides=[[1], [2, 2]],
    ),
    [IMAGE, normal(2, 2, 2, 2), normal(2), normal(1, 1, 4), normal(2, 1, 3)],
    convolutions,
    "multiconv",
)


def b_spline(degree, t):
    """The Cox-de Boor recursion, for knots at the integers."""
    if degree == 0:
        return ((t >= 0) & (t < 1)).float()
    return (t * b_spline(degree - 1, t) + (degree + 1 - t) * b_spline(degree - 1, t - 1)) / degree


for degree in (1, 2, 3):

    def spline_basis(points, sizes, is_open, degree=degree):
        scaled = points * (sizes - degree * is_open)
        offsets = torch.tensor([*itertools.product(range(degree + 1), repeat=2)]).flip(1)
        values = b_spline(degree, scaled.frac()[:, None] + degree - offsets).prod(2)
        knots = (scaled.long()[:, None] + offsets) % sizes
        return values, knots[..., 0] + sizes[0] * knots[..., 1]

    arrays = [positive(5, 2) % 1, indices(5, 4), indices(1, 0, dtype=np.uint8)]
    case("splinebasis", arrays, spline_basis, str(degree), degree=degree)
case(
    "splineweighting",
    [normal(2, 3), normal(4, 3, 2), normal(2, 2), indices([0, 3], [1, 1])],
    lambda x, w, values, numbers: (
        (x[:, None, None] @ w[numbers])[:, :, 0] * values[..., None]
    ).sum(1),
)

case(
    lambda b, x: b.aiOnnx.convtranspose(x, output_shape=[3, 3]),
    [IMAGE, normal(4, 1, 2, 2)],
    lambda x, w: F.conv_transpose2d(x, w)[..., :3, :3],
    "output-shape",
)
case(lambda b, x: b.aiOnnx.reducesumsquare(x, axes=[]), [CUBE], torch.square, "no-axes")
case(
    lambda b, x: b.aiOnnx.resize([*x, b.aiOnnx.constant(floats(1, 1, 0.7, 2.5))]),
    [IMAGE],
    lambda x: F.interpolate(x, scale_factor=(0.7, 2.5)),
    "resize-10",
)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), rtol=1e-4, atol=1e-5)
    assert actual.shape == expected.shape


@pytest.mark.parametrize("name", CASES)
def test_values_and_inferred_shapes(name):
    """Two steps, so that the operator also runs fused."""
    builder, feeds, _, outputs = CASES[name].build()
    twice = {key: np.stack([array, array]) for key, array in feeds.items()}
    results, _ = run(builder, twice, outputs, steps=2)
    for output, result in zip(outputs, results, strict=True):
        assert builder.getTensorShape(output) == list(result.shape[1:])
        assert builder.getTensorDtypeString(output) == result.dtype.name
    for result, expected in zip(results, CASES[name].expected()[1], strict=False):
        assert_close(result[1, ...], expected)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.differentiable])
def test_gradients(name):
    builder, feeds, names, outputs = CASES[name].build(weights=True)
    tensors, results = CASES[name].expected()
    terms, total = [], 0
    for output, result in zip(outputs, results, strict=False):
        if result.requires_grad:
            probe = np.asarray(normal(*result.shape, seed=3))
            product = builder.aiOnnx.mul([output, builder.aiOnnx.constant(probe)])
            terms.append(builder.aiGraphcore.identityloss([product], ReductionType.Sum))
            total = total + (result * torch.tensor(probe)).sum()
    total.backward()
    weights = {key: x for key, x in zip(names, tensors, strict=True) if x.requires_grad}
    found, _ = run(builder, feeds, [GRADIENT + key for key in weights], builder.aiOnnx.sum(terms))
    for gradient, weight in zip(found, weights.values(), strict=True):
        assert_close(gradient, weight.grad)


def test_every_method_adds_an_operator_that_runs():
    assert {method.op_type for method in METHODS.values()} == OPERATORS.names("ai.graphcore")


def with_inputs(*arrays, **options):
    builder = popart.Builder(**options)
    feeds = {builder.addInputTensor(popart.TensorInfo(array)): array for array in arrays}
    return builder, feeds, list(feeds)


def test_a_maximum_of_zero_keeps_its_whole_gradient():
    builder, feeds, (rows,) = with_inputs(indices(0, 0, 2))
    x = builder.addInitializedInputTensor(floats(0, -1, -2))
    y = builder.aiGraphcore.scatterreduce([x, rows], 3, reduction=ScatterReduction.Max)
    loss = builder.aiGraphcore.identityloss([y], ReductionType.Sum)
    (values, gradient), _ = run(builder, feeds, [y, GRADIENT + x], loss)
    assert (values.tolist(), gradient.tolist()) == ([0, 0, -2], [1, 0, 1])


def test_beam_search_finds_the_likeliest_labelling():
    scores = torch.tensor(normal(4, 1, 3)).log_softmax(2)
    totals = {}
    for path in itertools.product(range(3), repeat=4):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] = totals.get(labels, 0) + scores[range(4), 0, path].sum().exp().item()
    best = max(totals, key=totals.get)
    builder, feeds, names = with_inputs(scores.numpy(), indices(4, dtype=np.uint32))
    (score, length, labels), _ = run(
        builder, feeds, builder.aiGraphcore.ctcbeamsearchdecoder(names)
    )
    assert tuple(labels[0, 0, : length.item()]) == best
    assert np.exp(score.item()) == pytest.approx(totals[best], rel=1e-5)


def test_shaped_dropout_shares_its_mask_and_only_trains():
    builder = popart.Builder()
    x = builder.addInitializedInputTensor(np.ones((3, 400), np.float32))
    y = builder.aiGraphcore.shapeddropout([x], [400], 0.75)
    loss = builder.aiGraphcore.identityloss([y], ReductionType.Sum)
    (dropped, gradient), _ = run(builder, {}, [y, GRADIENT + x], loss)
    assert set(dropped.flat) == {0, 4} and (dropped == dropped[0]).all()
    assert dropped.mean() == pytest.approx(1, abs=0.3) and (gradient == dropped).all()
    assert (run(builder, {}, [y])[0][0] == 1).all()


def read(session, name, like):
    weights = {name: np.empty_like(like)}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(weights))
    return weights[name]


def test_a_constant_has_a_gradient():
    builder = popart.Builder()
    x = builder.aiOnnx.constant(MATRIX)
    loss = builder.aiOnnx.reducesumsquare([builder.aiOnnx.transpose([x])], keepdims=0)
    np.testing.assert_allclose(run(builder, {}, [GRADIENT + x], loss)[0][0], 2 * MATRIX)


@pytest.mark.parametrize(("opset", "correction"), [("aiOnnx", 0), ("aiGraphcore", 1)])
def test_batch_norm_stores_its_variance(opset, correction):
    builder, feeds, (x,) = with_inputs(IMAGE)
    names = list(map(builder.addInitializedInputTensor, [*AFFINE, normal(4), positive(4)]))
    y, *_ = getattr(builder, opset).batchnormalization([x, *names], 5, momentum=0.8)
    _, session = run(builder, feeds, [y], builder.aiGraphcore.l1loss([y], 1))
    expected = 0.8 * positive(4) + 0.2 * IMAGE.var((0, 2, 3), ddof=correction)
    np.testing.assert_allclose(read(session, names[3], expected), expected, rtol=1e-5)


def test_copyvarupdate_writes_its_variable():
    builder, feeds, (x,) = with_inputs(MATRIX)
    variable = builder.addInitializedInputTensor(np.zeros_like(MATRIX))
    builder.aiGraphcore.copyvarupdate([variable, x])
    _, session = run(builder, feeds, [builder.aiOnnx.neg([x])], constantWeights=False)
    np.testing.assert_array_equal(read(session, variable, MATRIX), MATRIX)


def test_indices_have_32_bits_and_mix_with_wider_constants():
    builder, feeds, names = with_inputs(MATRIX)
    largest = builder.aiOnnx.argmax(names, keepdims=0)
    shifted = builder.aiOnnx.add([largest, builder.aiOnnx.constant(np.array([1]))])
    (found, moved), _ = run(builder, feeds, [largest, shifted])
    np.testing.assert_array_equal(found, MATRIX.argmax(0).astype(np.int32), strict=True)
    np.testing.assert_array_equal(moved, found + 1)


def test_tensors_are_printed_even_if_nothing_reads_them(capfd):
    builder, feeds, (x,) = with_inputs(indices(1, 20))
    builder.aiGraphcore.printtensor([builder.aiOnnx.neg([x])])
    run(builder, feeds, [builder.aiOnnx.abs([x])])
    assert capfd.readouterr().err == "Neg:0: [ -1 -20]\n"


def test_gradients_are_printed_under_their_own_name(capfd):
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(floats(1, -2), "w")
    loss = builder.aiGraphcore.l1loss([builder.aiGraphcore.printtensor([w], digits=2)], 1)
    run(builder, {}, [loss], loss)
    assert capfd.readouterr().err.splitlines() == ["w: [ 1.0 -2.0]", "Gradient___w: [ 0.5 -0.5]"]


def test_abort_stops_the_run_only_if_its_condition_holds():
    builder, _, (x,) = with_inputs(floats(0))
    builder.aiGraphcore.abort([x], "tripwire")
    y = builder.aiOnnx.exp([x])
    assert run(builder, {x: floats(0)}, [y])[0][0] == 1
    with pytest.raises(popart.poplar_runtime_error, match=r"Abort Program.*tripwire"):
        run(builder, {x: floats(2)}, [y])


def test_a_slice_outside_the_tensor_is_an_error():
    builder, feeds, names = with_inputs(MATRIX, indices(2))
    y = builder.aiGraphcore.dynamicslice(names, [0], [2], debugContext="window")
    with pytest.raises(popart.popart_exception, match=r"(?s)Index 3 is out of range.*window"):
        run(builder, feeds, [y])


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda b, x: b.aiOnnx.add([x, b.aiOnnx.transpose([x])]), r"\[3, 4\] and \[4, 3\] are not"),
        (lambda b, x: b.aiOnnx.add([x, b.aiOnnx.cast([x], "INT32")]), "types FLOAT and INT32"),
        (lambda b, x: b.aiOnnx.matmul([x, x]), "contracting dimensions unequal"),
        (lambda b, x: b.aiOnnx.reducemax([x], axes=[2]), r"Axis 2 is out of .* \[-2, 1\]"),
        (lambda b, x: b.aiOnnx.randomnormallike([x], seed=1), "seed attribute is not supported"),
        (lambda b, x: b.aiOnnx.dropout([x], 1, 1.0)[0], r"interval \[0,1\)"),
        (lambda b, x: b.aiGraphcore.reverse([x], [1, 1]), "Dimension 1 appears multiple times"),
        (lambda b, x: b.aiGraphcore.subsample([x], [1, 0]), "0 stride at index 1"),
        (lambda b, x: b.aiGraphcore.dynamiczero([x, x], [0], [1]), "an integer start"),
        (lambda b, x: b.aiGraphcore.scatterreduce([x, x], 0), "axis_size = 0 is not valid"),
        (lambda b, x: b.customOp("Mine", 1, "my.ops", [x], {})[0], "my.ops.Mine"),
    ],
)
def test_faulty_nodes_are_refused_by_the_session(add, message):
    builder, feeds, (x,) = with_inputs(MATRIX)
    output = add(builder, x)
    with pytest.raises(popart.popart_exception, match=message):
        run(builder, feeds, [output])


@pytest.mark.parametrize(
    ("operator", "reduce"), [("Add", np.sum), ("Mean", np.mean), ("Max", np.max), ("Mul", np.prod)]
)
def test_collectives_combine_replicas_and_a_broadcast_input(operator, reduce):
    builder, kind = popart.Builder(), popart.CollectiveOperator[operator]
    x = builder.addInputTensor("FLOAT", [4])
    shared = builder.addInputTensor(
        "FLOAT", [4], popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    )
    y = builder.aiOnnx.add([x, shared])
    whole = builder.aiGraphcore.replicatedallreduce([y], kind)
    part = builder.aiGraphcore.replicatedreducescatter([y], kind)
    feeds = {x: MATRIX, shared: normal(4)}
    (wholes, parts), _ = run(builder, feeds, [whole, part], replicas=3)
    expected = reduce(MATRIX + normal(4), axis=0)
    np.testing.assert_allclose(wholes, [expected] * 3, rtol=1e-5)
    np.testing.assert_allclose(parts.ravel(), np.pad(expected, (0, 2)), rtol=1e-5)


@pytest.mark.parametrize("name", ["ctcloss", "detach"])
def test_gradients_of_inputs_that_no_weight_precedes(name):
    builder, feeds, names, (output,) = CASES[name].build()
    tensors, (result,) = CASES[name].expected()
    result.sum().backward()
    loss = builder.aiGraphcore.identityloss([output], ReductionType.Sum)
    assert_close(run(builder, feeds, [GRADIENT + names[0]], loss)[0][0], tensors[0].grad)
