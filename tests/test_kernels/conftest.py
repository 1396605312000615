import math

import pytest
import torch

from tremula.kernels import choice
from tremula.kernels.library import instructions


@pytest.fixture(autouse=True)
def every_match_is_taken(monkeypatch):
    """However small the tensors are."""
    if instructions() is None:
        pytest.skip("the kernels need AVX2 or NEON")
    monkeypatch.setattr(choice, "_LEAST_SAVING", -math.inf)
    monkeypatch.setattr(choice, "_LEAST_TOTAL_SAVING", -math.inf)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)
