"""The cache under damage, races, kills and a full disk. tests/test_engine has real entries."""

import json
import multiprocessing
import os
import resource
import signal
import stat
import time

import pytest
import torch

import poptorch
from tests.test_robustness.support import Network, data, fork, status, trainer_of
from tremula.cache import Cache, digest

CODE = b"compiled" * 100


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def build(folder):
    (folder / "routine.so").write_bytes(CODE)


def code_in(cache, builder=build):
    return (cache.get_or_build(digest("model"), builder) / "routine.so").read_bytes()


def from_another_release(entry):
    manifest = json.loads((entry / "manifest.json").read_text())
    (entry / "manifest.json").write_text(json.dumps(manifest | {"format": 0}))


DAMAGE = {
    "truncated": lambda entry: (entry / "routine.so").write_bytes(CODE[:-1]),
    "one byte": lambda entry: (entry / "routine.so").write_bytes(b"C" + CODE[1:]),
    "missing": lambda entry: (entry / "routine.so").unlink(),
    "no manifest": lambda entry: (entry / "manifest.json").unlink(),
    "binary manifest": lambda entry: (entry / "manifest.json").write_bytes(b"\xff\x00"),
    "stray folder": lambda entry: (entry / "stray").mkdir(),
    "stale": from_another_release,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_is_built_again(cache, damage):
    DAMAGE[damage](cache.get_or_build(digest("model"), build))
    assert cache.get(digest("model")) is None
    assert code_in(cache) == CODE and cache.get(digest("model"))


def test_another_pytorch_or_processor_has_other_keys(monkeypatch):
    keys = {digest("model")}
    monkeypatch.setattr(torch, "__version__", "2.99")
    keys.add(digest("model"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx1024": True})
    assert len(keys | {digest("model")}) == 3


def test_processes_that_want_one_entry_build_it_once(cache, tmp_path):
    together = multiprocessing.get_context("fork").Barrier(3)

    def counted(folder):
        (tmp_path / f"built-{os.getpid()}").touch()
        build(folder)

    def want():
        together.wait(60)
        assert code_in(cache, counted) == CODE
        cache.get_or_build(digest(os.getpid()), build)

    assert [status(child) for child in [fork(want) for _ in range(3)]] == [0, 0, 0]
    assert (len(list(tmp_path.glob("built-*"))), cache.usage().entries) == (1, 4)


def test_a_killed_builder_leaves_no_lock_and_its_draft_is_removed(cache):
    def die(folder):
        build(folder)
        os.kill(os.getpid(), signal.SIGKILL)

    assert status(fork(lambda: code_in(cache, die))) == -signal.SIGKILL
    assert cache.get(digest("model")) is None and code_in(cache) == CODE
    cache.get_or_build(digest("another"), build)
    assert not list(cache.folder.glob("*draft*"))


def test_a_full_disk_leaves_no_entry(cache):
    def build_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(OSError):
            code_in(cache)

    assert status(fork(build_without_room)) == 0
    assert cache.usage().size == 0 and code_in(cache) == CODE


def test_an_unusable_cache_folder_only_costs_speed(tmp_path, monkeypatch):
    monkeypatch.setattr("tremula.toolchain._warned", set())
    (tmp_path / "file").touch()
    options = poptorch.Options().enableExecutableCaching(tmp_path / "file/cache")
    options.Tremula.backend("inductor")
    trainer, _ = trainer_of(Network(), options)
    with pytest.warns(UserWarning, match="uncompiled") as caught:
        losses = [trainer(*data(4)) for _ in range(3)]
    assert len(caught) == 1 and losses[2] < losses[0]


def off_chip_trainer(folder):
    options = poptorch.Options().enableExecutableCaching(folder)
    options.Tremula.backend("direct")
    location = poptorch.TensorLocationSettings().useOnChipStorage(False)
    options.TensorLocations.setOptimizerLocation(location)
    return trainer_of(Network(), options)[0]


def test_no_room_for_off_chip_state_is_an_error_and_not_a_crash(tmp_path):
    trainer = off_chip_trainer(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(poptorch.Error, match="no room for"):
            trainer(*data(4))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert trainer(*data(4)).isfinite()


def test_our_files_are_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("TREMULA_POOL_DIR", str(tmp_path / "pool"))
    umask = os.umask(0)
    try:
        entry = Cache(tmp_path / "cache").get_or_build(digest("model"), build)
        trainer = off_chip_trainer(tmp_path / "off-chip")
        trainer(*data(4))
    finally:
        os.umask(umask)
    paths = [path for path in tmp_path.rglob("*") if path.parent != entry]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o77] == []
    assert list((tmp_path / "pool").iterdir())
    assert list((tmp_path / "off-chip/tremula").iterdir()) == []  # Its file has no name.


def test_processes_take_turns_and_leave_no_file(cache, tmp_path):
    log = tmp_path / "log"

    def work():
        with cache.turn(digest("model")):
            for mark in "()":
                with log.open("a") as file:
                    file.write(mark)
                time.sleep(0.1)

    assert [status(child) for child in [fork(work) for _ in range(3)]] == [0] * 3
    assert log.read_text() == "()()()" and not list(cache.folder.iterdir())
