import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Tests start with a cold cache, and leave the user's cache and IPUs alone."""
    folder = tmp_path_factory.mktemp("tremula")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREMULA_CACHE_DIR", str(folder / "cache"))
        patch.setenv("TREMULA_POOL_DIR", str(folder / "pool"))
        # Tests that are about compilation ask for it.
        patch.setenv("TREMULA_BACKEND", os.environ.get("TREMULA_BACKEND", "direct"))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def default_precision():
    """The benchmark's peers turn TF32 off for their whole process."""
    yield
    torch.backends.cudnn.allow_tf32 = True


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
