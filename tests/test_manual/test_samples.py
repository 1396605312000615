"""The Python in every page runs, block after block, as one program."""

import runpy
import textwrap

import pytest

from tests.test_manual.test_examples import ROOT, python_blocks
from tests.test_manual.test_links import PAGES

EXCERPTS = ("scaling.md", "frameworks.md")
"""They show parts of the programs in examples/, which have tests of their own."""
GIVEN = {
    "poprun.md": """
        import poptorch, torch
        class Model(torch.nn.Linear):
            def forward(self, x):
                return poptorch.identity_loss(super().forward(x), "mean")
        model, dataset = Model(4, 2), torch.utils.data.TensorDataset(torch.randn(16, 4))
        optimizer = poptorch.optim.SGD(model.parameters(), 0.1)
    """,
}
"""What a page leaves to its reader."""


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_blocks(page.read_text()) and page.name not in EXCERPTS],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [textwrap.dedent(GIVEN.get(page.name, "")), *python_blocks(page.read_text())]
    (tmp_path / "page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_needs_nothing_from_outside_the_project(page):
    assert "../shared" not in page.read_text()
