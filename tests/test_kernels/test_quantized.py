"""Products with quantised weights, against NumPy's, with the C++ and without it."""

import itertools

import numpy as np
import pytest
import torch

from tests.test_kernels.support import assert_within, bound
from tremula.kernels import quantized


@pytest.fixture(autouse=True, params=[True, False], ids=["native", "torch"])
def small_tiles(request, monkeypatch):
    monkeypatch.setattr(quantized, "_TILE", 2048)
    if not request.param:
        monkeypatch.setattr(quantized, "can_call", lambda library, x: False)


def pack(numbers, bits):
    digits = np.unpackbits(numbers[..., None], axis=-1, count=bits, bitorder="little")
    return torch.tensor(np.packbits(digits.reshape(*numbers.shape[:-1], -1), -1, "little"))


@pytest.mark.parametrize("seed", range(12))
def test_random_products_with_blocks_keep_the_bound(seed, threads):
    random = np.random.default_rng(seed)
    bits, size = [2, 4, 8][seed % 3], int(random.choice([16, 32, 48, 128]))
    shape = random.choice([1, 17, 150, 700]), random.integers(1, 1500 // size)
    numbers = random.integers(2**bits, size=(*shape, size), dtype=np.uint8)
    zeros = random.integers(2**bits, size=shape, dtype=np.uint8)
    scales = random.standard_normal(shape, np.float32)
    centred = numbers.astype(float) - (zeros[..., None] if seed % 2 else 2 ** (bits - 1))
    weight = torch.tensor(centred * scales[..., None]).flatten(1)
    operands = pack(numbers, bits), torch.tensor(scales), pack(zeros, bits) if seed % 2 else None
    for rows, backward in itertools.product([1, 3, 4, 5, 40], [False, True]):
        right = weight if backward else weight.t()
        x = torch.tensor(random.standard_normal((len(right), rows), np.float32)).t() + 1
        found = quantized.block_product(x, *operands, bits, backward)
        assert_within(found, x.double() @ right, bound("quantised product"))


@pytest.mark.parametrize("rows", [0, 1, 3, 9])
@pytest.mark.parametrize(
    ("bits", "size", "offset"), [(2, 16, 1), (4, 32, 1), (4, 16, 0), (8, 64, 1)]
)
def test_a_product_with_blocks_and_its_gradient(bits, size, offset, rows):
    random = np.random.default_rng(0)
    numbers = random.integers(2**bits, size=(70, 3, size), dtype=np.uint8)
    zeros = random.integers(2**bits, size=(70, 3), dtype=np.uint8)
    scales = random.random((70, 3), np.float32) / 2**bits
    centred = numbers.astype(float) - (zeros[..., None] if offset else 2 ** (bits - 1))
    weight = (centred * scales[..., None]).reshape(70, -1)
    x, seed = (random.standard_normal((rows, n), np.float32) for n in (3 * size, 70))
    leaf = torch.tensor(x, requires_grad=True)
    operands = pack(numbers, bits), torch.tensor(scales), pack(zeros, bits) if offset else None
    found = quantized.block_product(leaf, *operands, bits, False)
    found.backward(torch.tensor(seed))
    np.testing.assert_allclose(found.detach(), x @ weight.T, atol=1e-5)
    np.testing.assert_allclose(leaf.grad, seed @ weight, atol=1e-5)


@pytest.mark.parametrize("rows", [0, 1, 3, 9])
@pytest.mark.parametrize(("dtype", "low"), [(np.int8, -128), (np.int8, 100), (np.uint8, 240)])
def test_a_product_with_bytes_is_exact_beyond_float32(dtype, low, rows):
    random = np.random.default_rng(0)
    x = random.integers(240, 256, (rows, 1031), np.int32)
    weight = random.integers(low, low + 16, (1031, 21), dtype)
    with torch.autocast("cpu"):
        found = quantized.byte_product(torch.tensor(x), torch.tensor(weight))
    np.testing.assert_array_equal(found, x @ weight, strict=True)


def test_operands_that_do_not_fit_are_refused():
    packed = torch.zeros(4, 2, 8, dtype=torch.uint8)
    with pytest.raises(ValueError, match="do not fit"):
        quantized.block_product(torch.ones(1, 32), packed, torch.ones(4, 1), None, 4, False)
    with pytest.raises(ValueError, match="do not fit"):
        quantized.byte_product(torch.ones(1, 3).int(), packed[0])
