"""Operators against eager PyTorch: values and gradients, fused and one by one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import poptorch
from tests.test_poptorch.operator_support import (
    MICRO_BATCHES,
    SHAPE,
    Model,
    assert_trains_like_eager,
    assigned,
)

MASK = torch.tensor([True, False, True, True])


def changed_through_part(x, i):
    x = x.clone()
    x[:, i[0, 0]].mul_(3)
    x[..., i[0, 1] : i[0, 1] + 2] += 1
    return x


def packed(layer, x, i):
    sequences = pack_padded_sequence(x, [2, 4], batch_first=True, enforce_sorted=False)
    y, state = layer(sequences)
    y, lengths = pad_packed_sequence(y, batch_first=True, padding_value=-1.0, total_length=5)
    return y, state[-1], lengths


def ctc(x, i, targets, **options):
    scores = x.permute(2, 0, 1).log_softmax(-1)
    return F.ctc_loss(scores, targets, 6 - i[:, 0] % 2, torch.tensor([2, 1]), **options)


def attention(layer, x, i):
    late = torch.arange(4) > i[:, :1]
    return layer(x, mask=(i[0] < 0) & MASK[:, None], src_key_padding_mask=late)


def encoder():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 1).eval()


FUNCTIONS = {
    "activations": lambda x, i: (F.gelu(x), F.silu(x), F.mish(x), F.glu(x), F.hardswish(x)),
    "softmax": lambda x, i: (x.softmax(1), x.log_softmax(-1), x.logsumexp((0, 2))),
    "arithmetic": lambda x, i: (x.atan2(x + 1), x.lerp(x * x, 0.3), x % 0.7, i // (i + 1)),
    "reductions": lambda x, i: (x.var(1), x.prod(0), x.amax((1, 2)), x.norm(3), x.median()),
    "scans": lambda x, i: (x.cumsum(1), x.cumprod(2), *x.cummax(0)),
    "order": lambda x, i: (*x.topk(2), *x.sort(1), *x.median(2), x.argmin(1)),
    "products": lambda x, i: (x @ x.mT, torch.einsum("abc,abd->cd", x, x), x[0] @ x[1, 0]),
    "distances": lambda x, i: (torch.cdist(x, x + 1), F.cosine_similarity(x, x.flip(0))),
    "shapes": lambda x, i: (x.roll(1, 2), x.repeat(1, 2, 1), x.unfold(2, 3, 2), x.tril()),
    "strided": lambda x, i: (x.as_strided((3, 3), (2, 1), 1), x.diagonal(0, 1, 2)),
    "gather": lambda x, i: (x.gather(1, i[..., None]), x.take_along_dim(i[..., None], 2)),
    "index": lambda x, i: (x[:, i], x[i[0] % 2, :, i[1]], x.index_select(2, i[0]), x.take(i)),
    "scatter": lambda x, i: (
        x[..., 0].scatter_add(1, i, x[..., 1]),
        x[..., 0].scatter_reduce(1, i, x[..., 1], "amax"),
        x.index_add(1, i[0], x * 2),
        x.index_fill(2, i[1], 2.0),
    ),
    "assignment": lambda x, i: (assigned(x, x > 0, 1.0), assigned(x, (0, slice(1, 3)), x[1, :2])),
    "mixed integers": lambda x, i: assigned(i.long(), torch.tensor([1]), i[:1]),
    "constant mask": lambda x, i: (
        x[:, MASK],
        x[0, MASK.nonzero()],
        x[0, :, 0].masked_select(MASK),
    ),
    "constant repeats": lambda x, i: x.repeat_interleave(torch.tensor([2, 1]), 0),
    "constants in Python": lambda x, i: x * torch.arange(4).numpy().sum() * MASK.equal(MASK),
    "made inside": lambda x, i: assigned(torch.FloatTensor(2, 6).zero_(), 1, x[0, 0]) + x.new([2]),
    "tensor subscript": lambda x, i: (x[:, i[0, 0]], x[..., None, i[1, 1] - 4, 1:]),
    "tensor slice": lambda x, i: (
        x[..., i[0, 0] : i[0, 0] + 3 : 2],
        x.narrow(2, i[1, 0], 2),
    ),
    "tensor subscript in place": changed_through_part,
    "counting": lambda x, i: (F.one_hot(i, 4), i[0].bincount(x[0, :, 0].detach(), 4), x),
    "padding": lambda x, i: [F.pad(x, (1, 2), mode) for mode in ("reflect", "circular")],
    "pooling": lambda x, i: (
        F.max_pool1d(x, 2),
        F.avg_pool2d(x, 3, 2, 1),
        F.adaptive_avg_pool2d(x[None], 1),
        F.adaptive_max_pool2d(x, (3, 4)),
    ),
    "resizing": lambda x, i: [
        F.interpolate(x[None], (5, 7), mode=mode) for mode in ("nearest", "bilinear", "bicubic")
    ],
    "sampling": lambda x, i: F.grid_sample(x[None], x[None, ..., :2].tanh(), align_corners=True),
    "attention": lambda x, i: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "cross entropy": lambda x, i: F.cross_entropy(x.mT, i, ignore_index=2, label_smoothing=0.1),
    "losses": lambda x, i: (
        F.smooth_l1_loss(x, x.flip(0)),
        F.binary_cross_entropy(x.sigmoid(), (x > 0).float()),
        F.multi_margin_loss(x[0], i[0]),
        F.gaussian_nll_loss(x[0], x[1], x[0].exp()),
    ),
    "ctc": lambda x, i: ctc(x, i, i % 3 + 1),
    "ctc of joined targets": lambda x, i: ctc(x, i, i[0, :3] % 3, blank=3, reduction="none"),
    "fourier": lambda x, i: (torch.fft.irfft(torch.fft.rfft(x) * 1j), torch.fft.hfft(x)),
    "masked assignment": lambda x, i: (
        assigned(x, i > 1, x[0, 0]),
        assigned(x, (slice(None), torch.arange(4) != i[0, 0]), x[:, :3] * 2),
        x.masked_scatter(x > 0, x * 2),
    ),
    "filling": lambda x, i: (x[0].clone().fill_diagonal_(2), x.index_fill(1, i[0], x.mean())),
    "scalars as data": lambda x, i: (
        x[..., :2] * torch.tensor([i[0, 0], 2]) + torch.full([2], i[1, 1])
    ),
    "constant split": lambda x, i: x.tensor_split(torch.tensor([1, 4]), 2),
    "checkpoint": lambda x, i: checkpoint(torch.sin, x * x, use_reentrant=False),
}

LAYERS = {
    "convolution": (lambda: nn.Conv1d(4, 4, 3, padding="same", groups=2), None),
    "transposed convolution": (lambda: nn.ConvTranspose2d(2, 3, 2, stride=2), None),
    "batch norm": (lambda: nn.BatchNorm1d(4), None),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True), None),
    "group norm": (lambda: nn.GroupNorm(2, 4), None),
    "layer norm": (lambda: nn.LayerNorm(6), None),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)), None),
    "prelu": (lambda: nn.PReLU(4), None),
    "bilinear": (lambda: nn.Bilinear(6, 6, 2), lambda layer, x, i: layer(x, x)),
    "embedding": (lambda: nn.Embedding(4, 3, padding_idx=1), lambda layer, x, i: layer(i)),
    "sparse embedding": (lambda: nn.Embedding(4, 3, sparse=True), lambda layer, x, i: layer(i)),
    "embedding bag": (lambda: nn.EmbeddingBag(4, 3), lambda layer, x, i: layer(i)),
    "gru": (lambda: nn.GRU(6, 2, 2, batch_first=True), lambda layer, x, i: layer(x[:, :2])),
    "dropout between layers": (lambda: nn.RNN(6, 2, 2, dropout=1.0), None),
    "packed lstm": (lambda: nn.LSTM(6, 2, bidirectional=True), packed),
    "transformer": (encoder, attention),
}


@pytest.mark.parametrize("fusion", [1, MICRO_BATCHES])
@pytest.mark.parametrize("name", [*FUNCTIONS, *LAYERS])
def test_operator(name, fusion):
    make, function = LAYERS.get(name) or (lambda: None, FUNCTIONS[name])
    assert_trains_like_eager(
        Model(function, make()), fusion, torch.int32 if fusion == 1 else torch.int64
    )


def run(function, *inputs):
    return poptorch.inferenceModel(function)(*inputs)


def test_a_slice_wraps_round():
    x = torch.arange(6.0)
    assert run(lambda x, i: x[3 * i : (i + 1) * 3], x[:5], torch.tensor([1])).tolist() == [3, 4, 0]


def test_ipu_is_a_device():
    def function(x):
        return x.to("ipu") + torch.ones(2, device="ipu:0") + torch.tensor([1, 2]).ipu()

    assert run(function, torch.ones(2)).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda h, f: h @ f, torch.float32),
        (lambda h, f: torch.tensordot(h, f, 1), torch.float32),
        (lambda h, f: torch.cartesian_prod(h[0], f[0]), torch.float32),
        (lambda h, f: torch.cdist(h, f), torch.float32),
        (lambda h, f: h.lerp(f, 0.5), torch.float32),
        (lambda h, f: F.mse_loss(h, f), torch.float32),
        (lambda h, f: F.linear(h, f, f[0]), torch.float16),
        (lambda h, f: F.conv1d(h, f[..., None], f[0]), torch.float16),
        (lambda h, f: F.group_norm(f, 1, h[0], h[1]), torch.float32),
        (lambda h, f: assigned(h, torch.tensor([1]), f[:1]), torch.float16),
    ],
)
def test_half_meets_float(function, dtype):
    torch.manual_seed(0)
    h, f = torch.randn(3, 3).half(), torch.randn(3, 3)
    expected = function(h.float(), f).to(dtype)
    torch.testing.assert_close(run(function, h, f), expected, rtol=5e-3, atol=5e-3)


def test_parameters_stay_parameters():
    model = Model(lambda layer, x, i: x * layer.get_parameter("weight"), nn.PReLU())
    assert_trains_like_eager(model, 1)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * 0, "inf"),
        (lambda x: x - x, "inf"),
        (lambda x: x > 0, "nan"),
        (torch.exp, "99"),
    ],
)
def test_floating_point_exceptions(function, x):
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    model, one = poptorch.inferenceModel(function, options), torch.ones(1)
    torch.testing.assert_close(model(one), function(one))
    with pytest.raises(poptorch.Error, match="Floating point exception"):
        model(one * float(x))


def test_any_type_is_a_mask():
    x, mask = torch.ones(3), torch.tensor([1, 0, 1], dtype=torch.uint8)
    assert run(lambda x, m: x.masked_fill(m, 5), x, mask).tolist() == [5, 1, 5]


def test_inference_leaves_running_statistics():
    layer, x = nn.BatchNorm1d(2), torch.arange(6.0).view(3, 2)
    model = poptorch.inferenceModel(layer)
    torch.testing.assert_close(model(x), F.batch_norm(x, None, None, training=True))
    model.copyWeightsToHost()
    assert layer.running_mean.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x[:, : i[0, 0]], "length of this slice depends"),
        (lambda x, i: x[:, i[0, 0] : i[0, 1] + 1], "length of this slice depends"),
        (lambda x, i: x[:, i[0, 0] + 9], "Index 10 is out of range"),
        (lambda x, i: x[x > 0], "static shapes"),
        (lambda x, i: assigned(x, i > 0, x[0]), "selects 8 elements, but 4 values"),
        (lambda x, i: x.masked_scatter(x > 0, x[0]), "selects 48 elements, but the source has 24"),
        (lambda x, i: x.new_tensor([[i[0, 0]]]), "reads a tensor's value"),
        (lambda x, i: i[0].bincount(), "minlength"),
        (lambda x, i: i[0].bincount(minlength=1), "Index 1 is out of range"),
        (lambda x, i: pack_padded_sequence(x, i[0]), "Give the lengths as constants"),
        (lambda x, i: pack_padded_sequence(x, [1, 2, 1, 1]), "longest first"),
        (lambda x, i: ctc(x, i, i + 3), "Label 4 is out of range"),
        (lambda x, i: ctc(x, i, i[:, :1]), "target_lengths must be from 0 to 1, not 2"),
    ],
)
def test_errors(function, message):
    with pytest.raises(poptorch.Error, match=message):
        run(function, torch.ones(SHAPE), torch.ones(2, 4, dtype=torch.int32))


def test_a_shape_that_depends_on_values_raises_the_exception_that_the_sdk_does():
    with pytest.raises(torch._subclasses.fake_tensor.DynamicOutputShapeException):
        run(torch.nonzero, torch.ones(SHAPE))


def test_an_empty_tensor_that_breaks_a_rule_for_shapes_is_named():
    @torch.library.custom_op("empty_test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    @halve.register_fake
    def _(x):
        torch._check(x.numel())  # An int where a bool belongs, as in PyTorch's rule for Upsample.

    with pytest.raises(poptorch.Error, match=r"Zero-sized .* \(Got shape \[0, 2\]\)"):
        run(halve, torch.ones(0, 2))
