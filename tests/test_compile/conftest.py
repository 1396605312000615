import pytest

from tremula.runtime.executable import Executable


@pytest.fixture
def executables(monkeypatch):
    """Those that are made during the test."""
    made, construct = [], Executable.__init__

    def noting(self, *args, **kwargs):
        made.append(self)
        construct(self, *args, **kwargs)

    monkeypatch.setattr(Executable, "__init__", noting)
    return made
