import pytest

from tremula._compile import traced_update
from tremula.runtime.executable import Executable


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    """Optimisers without a rule are compiled, even for the tests' tiny models."""
    monkeypatch.setattr(traced_update, "_LEAST_SIZE", 0)


@pytest.fixture
def executables(monkeypatch):
    """Those that are made during the test."""
    made, construct = [], Executable.__init__

    def noting(self, *args, **kwargs):
        made.append(self)
        construct(self, *args, **kwargs)

    monkeypatch.setattr(Executable, "__init__", noting)
    return made
