"""The assertions that the SDK's acceptance tests import under the name ``helpers``."""

import torch


def _pair(actual, expected):
    return torch.as_tensor(actual), torch.as_tensor(expected)


def assert_allclose(*, actual, expected, check_dtype=False, **tolerances):
    """Equal in shape and close in value. Types may differ, since outputs are narrowed."""
    torch.testing.assert_close(*_pair(actual, expected), check_dtype=check_dtype, **tolerances)


def assert_allequal(*, actual, expected, check_dtype=False):
    assert_allclose(actual=actual, expected=expected, check_dtype=check_dtype, rtol=0, atol=0)
