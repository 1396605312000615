"""Every link between the manual's pages leads somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")])


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return re.findall(r"\]\(([^)\s]+)[^)]*\)", text) + re.findall(r"^\[.+\]: (\S+)", text, re.M)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


def broken_links(page):
    for link in links(page):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if url.scheme:
            continue
        if not target.exists() or (
            url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)
        ):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b`\n[1](#a-b) [2](a.md#c) [3](b.md) `x[0](y)`\n```\n[4](z)\n```\n")
    assert list(broken_links(page)) == ["a.md#c", "b.md"]


def test_the_readme_leads_to_every_page():
    linked = {urlsplit(link).path for link in links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - linked == set()
