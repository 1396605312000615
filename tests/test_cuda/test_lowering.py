"""What a step for a GPU holds, seen with fake CUDA tensors; and its results on a real one."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import poptorch
from tests.test_engine.steps import built
from tremula._torch.cuda import convolutions_as_products
from tremula.capture import capture_module
from tremula.graph import tensors_in
from tremula.kernels.attention import attention, attention_backward
from tremula.kernels.cuda.output_layer import padded_output_loss
from tremula.transforms import integer_products

aten = torch.ops.aten


class Around(nn.Module):
    """``function`` between a layer and a loss."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(16, 16), function

    def data(self, samples):
        return (torch.randn(samples, 4, 6, 16),)

    def forward(self, x):
        return poptorch.identity_loss(self.function(self.layer(x)).float(), "mean")


def calls(model, device):
    """Each operator of the step, with the types of its floating-point operands."""
    found = {}
    for node in built(model, [device]).routines[0].graph.nodes:
        operands = tensors_in([x.meta["val"] for x in node.all_input_nodes])
        types = {x.dtype for x in operands if x.is_floating_point()}
        found.setdefault(node.target, set()).update(types)
        assert all(x.device == device for x in tensors_in(node.meta["val"])), node.target
    return found


def scripted_factory():
    return torch.jit.CompilationUnit("def f(x):\n    return x + torch.ones(x.size(-1))\n").f


def integer_layer(x):
    whole = (x * 8).int()
    return x.sum() * (torch.bmm(whole[:, 0], whole[:, 1].mT) + whole[0, 0] @ whole[0, 1].T).sum()


def test_a_factory_that_names_no_device_runs_on_the_gpu(fake_gpu):
    assert aten.ones.default in calls(Around(scripted_factory()), fake_gpu)


def test_no_product_of_integers_reaches_cublas(fake_gpu):
    found = calls(Around(integer_layer), fake_gpu)
    assert torch.float64 in found[aten.bmm.default] & found[aten.mm.default]


@pytest.mark.cuda
@pytest.mark.parametrize("make", [scripted_factory, lambda: integer_layer])
def test_both_on_a_gpu(make, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cuda")
    x = torch.randint(-9, 9, (2, 4, 6, 16)).float()
    torch.testing.assert_close(poptorch.inferenceModel(lambda x: make()(x))(x), make()(x))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_products_of_integers_wrap_as_on_a_cpu(dtype, monkeypatch):
    monkeypatch.setattr(integer_products, "_LONGEST", 5)
    draw, limits = random.Random(0), torch.iinfo(dtype)
    for inner in (0, 1, 5, 13):
        shapes = draw.choice([[(2, 3, inner), (2, inner, 4)], [(3, inner), (inner,)]])
        left, right = (torch.randint(limits.min, limits.max, s, dtype=dtype) for s in shapes)
        assert torch.equal(integer_products.exact_product(left, right), left @ right)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_with_dropout_is_one_kernel_in_the_models_type(masked, dtype, fake_gpu):
    def attend(x):
        mask = x[:, :1, :, :6] > 0 if masked else None
        keys = x.narrow(1, 0, 2)
        return F.scaled_dot_product_attention(x, keys, keys, mask, 0.1, not masked, enable_gqa=True)

    found = calls(Around(attend).to(dtype), fake_gpu)
    assert found[attention] == {dtype} and attention_backward in found
    assert not {aten.bmm.default, aten._safe_softmax.default, aten.tril.default} & set(found)


def test_an_output_layer_in_half_is_one_kernel(fake_gpu):
    class Classifier(Around):
        def forward(self, x):
            return F.cross_entropy(self.layer(x).flatten(0, 2), x.flatten(0, 2).argmax(1))

    found = calls(Classifier(None).half(), fake_gpu)
    assert found[padded_output_loss] == {torch.half} and aten._log_softmax.default not in found


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_cuda_autocast_gives_the_types_that_it_would_on_a_gpu(dtype, fake_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: True)

    def forward(inputs):
        x = inputs[0].cuda() + torch.ones(4, device="cuda")
        with torch.autocast("cuda", dtype):
            y = F.linear(x, x)
            with torch.autocast("cuda", enabled=False):
                exact = x @ x
            wide = [y.softmax(-1), F.layer_norm(y, [4]), y.sum(), y**2, 1 / y, F.normalize(y)]
            return [y, y.relu(), y.mean(), exact, F.mse_loss(y, y), *wide]

    program = capture_module(None, forward, [torch.ones(4, 4)], training=False)
    monkeypatch.setattr(torch._subclasses.fake_tensor, "init_gpu_context", lambda _: None)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    with FakeTensorMode():
        expected = [x.dtype for x in forward([torch.ones(4, 4, device=fake_gpu)])]
    assert [spec.dtype for spec in program.outputs] == expected
    assert expected[0] == dtype


@pytest.mark.parametrize(("precision", "tf32"), [("highest", False), ("high", True)])
def test_convolutions_use_tf32_only_if_products_do(precision, tf32):
    torch.set_float32_matmul_precision(precision)
    try:
        with convolutions_as_products():
            assert torch.backends.cudnn.allow_tf32 == tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.backends.cudnn.allow_tf32


def test_the_first_of_two_threads_to_finish_leaves_tf32_off():
    first, second = convolutions_as_products(), convolutions_as_products()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
