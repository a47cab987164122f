"""Every relative link, and every path of the repository, that the manual names exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = (".ci", "bench", "bindings", "capi", "docs", "examples", "impl", "tests")
SOURCES = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^ ):]+)\)", prose(page))
    assert [link for link in links if not exists(link)] == []


@each_page
def test_paths_from_the_root(page):
    """A `<name>` in a path stands for any."""
    start = "|".join(map(re.escape, FOLDERS))
    paths = re.findall(rf"(?<![\w/.>-])(?:{start})/[\w/.*<>-]*[\w*>]", page.read_text())
    assert [path for path in paths if not any(ROOT.glob(re.sub(r"<\w+>", "*", path)))] == []


@each_page
def test_source_files_named_by_the_end_of_their_path(page):
    names = re.findall(r"`([\w/*]+\.(?:h|c|cpp|cu|cuh|py|rs))`", prose(page))
    names = [name for name in names if not name.startswith("include/")]  # Of an installation.
    assert [name for name in names if not any(path.match(name) for path in SOURCES)] == []
