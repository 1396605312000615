import os

import pytest

from tremula.cli.main import main


@pytest.fixture
def tremula(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("TREMULA_", "POPTORCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TREMULA_POOL_DIR", str(tmp_path / "pool"))
    monkeypatch.setenv("TREMULA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")

    def call(*words):
        status = main(words)
        return status, "".join(capsys.readouterr())

    return call
