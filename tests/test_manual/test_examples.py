"""The manual's examples run, and scale as it says. Each checks its own weights."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests.test_distributed.support import POPRUN, run
from tremula.kernels.registry import ROWS

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/scaling"
GUIDE = (ROOT / "docs/scaling.md").read_text()
STATE_BYTES = 4 * (33 * 128 + 3 * 129 * 128 + 129 * 10)
ALONE = {
    "device_iterations": "30 updates of 4 samples",
    "accumulation": "3 updates of 32 samples.*fusion width 8",
    "recomputation": "1 of 2 segments recomputed",
    "off_chip": f"{STATE_BYTES:,} bytes of optimiser state are off chip",
    "pipelining": "2 pipelined stages",
    "sharded_execution": "2 sequential stages",
    "replication": "3 updates of 16 samples",
}
LAUNCHED = {
    "instances": "3 updates of 16 samples",
    # Only the three square matrices are large enough to share out.
    "sharded_state": f"holds {STATE_BYTES - 4 * 3 * 128 * 128 // 2:,} bytes",
    "tensor_parallel": "holds 32,768 of 65,536 bytes",
}


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


@pytest.mark.parametrize("name", ALONE)
def test_an_example(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delitem(sys.modules, "common", raising=False)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert re.search(ALONE[name], capsys.readouterr().out)


@pytest.mark.parametrize("name", LAUNCHED)
def test_an_example_under_poprun(name):
    flags, script = re.search(rf"^poprun (.*) python (\S+/{name}\.py)$", GUIDE, re.M).groups()
    job = run(*POPRUN, *shlex.split(flags), sys.executable, script, cwd=ROOT)
    assert (job.status, job.out.count(LAUNCHED[name])) == (0, 2), job.out + job.err


def test_the_guide_quotes_every_example():
    quoted = set()
    for section in GUIDE.split("\n## ")[1:]:
        (name,) = re.findall(r"\[(\w+)\.py\]", section)
        (snippet,) = python_blocks(section)
        assert snippet in (EXAMPLES / f"{name}.py").read_text()
        quoted.add(name)
    assert quoted == {*ALONE, *LAUNCHED} == {f.stem for f in EXAMPLES.glob("*.py")} - {"common"}


def test_the_page_of_kernels_lists_every_row_with_its_bound(capsys):
    page = (ROOT / "docs/kernels.md").read_text()
    listed = {}
    for names, bound in re.findall(r"^\| (`.+?`) \|.*\| ([\de-]+) \|$", page, re.M):
        listed |= dict.fromkeys(re.findall(r"`(.+?)`", names), float(bound))
    assert listed == {row.name: row.error for row in ROWS}
    (code,) = python_blocks(page)
    exec(code, {})
    assert capsys.readouterr().out.strip() == code.rpartition("# ")[2].strip()


@pytest.mark.parametrize(
    ("page", "result"),
    [("report.md", "profile/trace.json"), ("reliability.md", "checkpoint.pt")],
)
def test_the_code_in_a_page_runs(page, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(python_blocks((ROOT / "docs" / page).read_text())), {"__name__": "manual"})
    assert (tmp_path / result).stat().st_size
