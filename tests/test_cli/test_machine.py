"""``tremula devices``, ``cache`` and ``doctor``."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tremula.cache import Cache
from tremula.runtime import cores, pool

HOLDER = "from tremula.runtime import pool; lease = pool.acquire(2); print(flush=True); input()"


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def fill(folder, megabytes, letter="a"):
    data = bytes(megabytes * 2**20)
    return Cache(folder).get_or_build(letter * 40, lambda at: (at / "code").write_bytes(data))


def test_devices_names_the_holder_until_it_is_killed(tremula, monkeypatch):
    monkeypatch.setenv("TREMULA_IPUS", "8")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", f"'\x1b[2J'; {HOLDER}"], **pipes) as holder:
        holder.stdout.readline()
        status, text = tremula("devices")
        holder.kill()
    assert status == 0 and text.startswith("8 virtual IPUs, 6 free")
    assert f"0-1 cpu process {holder.pid}: " in rows(text)[3] and "\x1b" not in text
    assert {"2-7 cpu nobody", "0-7 1 6", "8-11 2 3", "12-13 4 1", "14 8 0"} <= set(rows(text))
    assert "0-7 cpu nobody" in rows(tremula("devices")[1])


def test_devices_shows_how_ipus_go_round_the_gpus(tremula, monkeypatch):
    gpus = tuple(torch.device("cuda", index) for index in range(2))
    monkeypatch.setattr(pool, "real_devices", lambda: gpus)
    with pool.acquire(1):
        assert "1-63 cuda:1, cuda:0 nobody" in rows(tremula("devices")[1])


def test_cache_counts_and_clears_its_own_files_only(tremula, tmp_path, monkeypatch):
    assert "entries 0" in rows(tremula("cache")[1])
    assert tremula("cache", "clear")[0] == 0 and not (tmp_path / "cache").exists()
    entries = [fill(tmp_path / "cache", 1), fill(tmp_path / "cache", 2, "b")]
    (tmp_path / "cache" / "notes.txt").write_text("mine")
    monkeypatch.setenv("TREMULA_CACHE_LIMIT_MB", "7")
    shown = rows(tremula("cache", "show")[1])
    assert shown[1:] == ["entries 2", "size 3.0 MB", "limit 7.0 MB (TREMULA_CACHE_LIMIT_MB)"]
    assert tremula("cache", "clear") == (0, f"Freed 3.0 MB in {tmp_path / 'cache'}.\n")
    assert not any(entry.exists() for entry in entries)
    assert (tmp_path / "cache" / "notes.txt").read_text() == "mine"


def test_clearing_spares_what_is_being_built(tremula, tmp_path):
    def build(draft):
        (draft / "code").write_text("half of it")
        status, text = tremula("cache", "clear")
        assert status == 1 and "in use by a running program" in text

    entry = Cache(tmp_path / "cache").get_or_build("a" * 40, build)
    assert (entry / "code").read_text() == "half of it"


def test_cache_finds_a_programs_own_folder(tremula, tmp_path, monkeypatch):
    usual, own = fill(tmp_path / "cache", 1), fill(tmp_path / "exe/tremula", 2)
    earlier = fill(tmp_path / "exe", 1)  # Where release 0.1.0 put it.
    monkeypatch.setenv("POPTORCH_CACHE_DIR", "exe")
    assert "size 3.0 MB" in rows(tremula("cache")[1])
    tremula("cache", "--folder", "cache", "clear")
    assert own.exists() and not usual.exists()
    tremula("cache", "--folder", "exe", "clear")
    assert not own.exists() and not earlier.exists()
    status, text = tremula("cache", "clear", "--folder", "missing")
    assert status == 2 and "no folder 'missing'" in text


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        ("devices", "TREMULA_IPUS"),
        ("devices", "TREMULA_DEVICE"),
        ("cache", "TREMULA_CACHE_LIMIT_MB"),
    ],
)
def test_a_bad_setting_is_named(tremula, monkeypatch, command, variable):
    monkeypatch.setenv(variable, "lots")
    status, text = tremula(command)
    assert status == 2 and text.startswith(f"tremula {command}: ") and variable in text


def verdicts(text):
    return {
        name: (status, rest) for status, name, rest in (row.split(" ", 2) for row in rows(text))
    }


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_doctor_passes_a_working_machine(tremula, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    status, text = tremula("doctor")
    found = verdicts(text)
    assert status == 0, text
    assert {found[name][0] for name in ("versions", "packages", "compiler", "pool")} == {"ok"}
    assert torch.__version__ in found["versions"][1]
    assert found["kernels"][0] == "ok" and "Winograd convolution" in found["kernels"][1]


@pytest.mark.parametrize(
    ("variable", "value", "check", "verdict", "advice"),
    [
        ("CXX", "no-such-compiler", "compiler", "warning", "Install g++"),
        ("CXX", "false", "compiler", "warning", "cannot build C++17"),
        ("CXX", "false", "kernels", "warning", "in place of: product"),
        ("TREMULA_KERNELS", "0", "kernels", "ok", "off"),
        ("TREMULA_BACKEND", "fast", "settings", "error", "direct"),
        ("TREMULA_DEVICE", "cuda:99", "devices", "error", "TREMULA_DEVICE"),
        ("TREMULA_CACHE_DIR", "file/cache", "cache", "error", "Set TREMULA_CACHE_DIR"),
        ("POPTORCH_CACHE_DIR", "file/cache", "cache", "error", "Set POPTORCH_CACHE_DIR"),
        ("TREMULA_CACHE_LIMIT_MB", "1G", "cache", "error", "whole number"),
    ],
)
def test_doctor_finds_a_fault_and_goes_on(
    tremula, tmp_path, monkeypatch, variable, value, check, verdict, advice
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "true")
    monkeypatch.setenv(variable, value)
    status, text = tremula("doctor")
    found = verdicts(text)
    assert status == (verdict == "error")
    assert found[check][0] == verdict and advice in found[check][1]
    assert found["pool"][0] == "ok"


@pytest.mark.parametrize(
    ("threads", "quota", "advice"),
    [(4, None, None), (8, None, None), (9, None, 4), (1, None, 4), (4, 2.5, 2)],
)
def test_doctor_weighs_threads_against_cores(tremula, monkeypatch, threads, quota, advice):
    monkeypatch.setenv("CXX", "true")
    monkeypatch.setattr(cores, "usable_cores", lambda: [(n, n + 4) for n in range(4)])
    monkeypatch.setattr(cores, "container_quota", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    verdict, text = verdicts(tremula("doctor")[1])["threads"]
    assert verdict == ("warning" if advice else "ok")
    assert advice is None or f"OMP_NUM_THREADS={advice}" in text


def test_doctor_notices_the_sdks_own_packages(tremula, tmp_path, monkeypatch):
    os.makedirs("sdk/popart")
    (tmp_path / "sdk" / "popart" / "__init__.py").touch()
    monkeypatch.setenv("CXX", "true")
    monkeypatch.syspath_prepend(tmp_path / "sdk")
    monkeypatch.delitem(sys.modules, "popart", raising=False)
    status, text = tremula("doctor")
    assert status == 1 and "Take that folder off PYTHONPATH" in verdicts(text)["packages"][1]
