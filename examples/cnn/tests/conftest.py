import sys
from pathlib import Path

import pytest

# pytest's importlib mode does not make `utils` and `import_helper` importable.
sys.path.insert(0, str(Path(__file__).parent))


def pytest_configure(config):
    for marker in (
        "serial: must not run beside other tests",
        "ipus(count): the IPUs that a test needs; the virtual pool always has them",
        "ipu_version(name): the IPU that a test was written for",
    ):
        config.addinivalue_line("markers", marker)


@pytest.fixture(autouse=True)
def private_image_cache(tmp_path_factory, monkeypatch):
    import import_helper  # noqa: F401
    from classifier.data import cache

    folder = tmp_path_factory.getbasetemp() / "images"
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(folder))
