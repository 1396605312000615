"""The kernels for one token, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.test_kernels.support import assert_within
from tremula.kernels import decoding


@pytest.mark.parametrize(("depth", "columns"), [(1, 70_001), (701, 333), (30, 2500), (66_000, 1)])
def test_a_row_times_a_matrix(depth, columns, threads):
    torch.manual_seed(0)
    x, weight = torch.randn(1, 1, depth), torch.randn(depth, columns)
    assert not decoding.is_row_product(x, weight)
    with torch.inference_mode():
        assert decoding.is_row_product(x, weight)
        assert not decoding.is_row_product(x.expand(2, 1, depth), weight)
    assert_within(decoding.row_product(x, weight), x.double() @ weight.double(), 1e-5)


@pytest.mark.parametrize(("cached", "width"), [(1, 6), (15, 64), (300, 100)])
def test_attention_with_a_growing_cache(cached, width, threads):
    torch.manual_seed(0)
    token, caches = torch.randn(2, 1, 10 * width), torch.randn(2, 2, 2, cached, width)
    y, *grown = decoding.decode(token, *caches, None, None, False, width**-0.5)
    query, *new = token.view(2, 10, 1, width).split([6, 2, 2], 1)
    expected = [torch.cat(pair, 2) for pair in zip(caches, new, strict=True)]
    torch.testing.assert_close(grown, expected, rtol=0, atol=0)
    wide = (x.double() for x in (query, *expected))
    assert_within(y, F.scaled_dot_product_attention(*wide, enable_gqa=True).view(2, 1, -1), 5e-6)


@pytest.mark.parametrize("shape", [(1, 5), (0, 16), (2, 50, 579)])
def test_the_norm_of_a_sum(shape, threads):
    torch.manual_seed(0)
    (x, skip), gains = torch.randn(2, *shape), torch.randn(shape[-1])
    y, total = decoding.skip_rms_norm(x, skip, gains, 0.1)
    assert torch.equal(total, x + skip)
    assert_within(y, F.rms_norm(total.double(), gains.shape, gains.double(), 0.1), 2e-6)
