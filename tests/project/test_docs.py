"""The manual stays short, and the links in every Markdown file lead somewhere."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from parts import ROOT

README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
FIXTURE_NOTES = sorted(ROOT.glob("tests/*/README.md"))
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *MANUAL,
    *FIXTURE_NOTES,
    ROOT / "model_store/portrait/README.md",
]


def prose_of(page):
    """A page without its code blocks, whose comments would pass for headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors_of(page):
    """GitHub makes a heading lower case, drops its punctuation and turns spaces into hyphens."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    return re.findall(r"\]\(([^)\s]+)", prose_of(page))


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return False
    return not url.fragment or url.fragment in anchors_of(target)


def broken_links(page):
    return [link for link in links_of(page) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_missing_file_or_heading_counts_as_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "## Logs, and serve.yaml\n```sh\n# comment\n```\n"
        "[a](#logs-and-serveyaml) [b](a.md#comment) ![c](c.png) [d](https://example.com/d)"
    )
    assert broken_links(page) == ["a.md#comment", "c.png"]


def test_manual_is_within_15_pages_and_17000_words():
    words = sum(len(page.read_text(encoding="utf-8").split()) for page in [README, *MANUAL])
    assert 0 < len(MANUAL) <= 15
    assert words <= 17_000
