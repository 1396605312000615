import pytest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREMULA_POOL_DIR", str(tmp_path / "pool"))
    monkeypatch.setenv("TREMULA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    for name in ("PYTHONPATH", "TREMULA_IPUS", "TREMULA_NOTICES"):
        monkeypatch.delenv(name, raising=False)
