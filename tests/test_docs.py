"""The docs use the names that the code uses."""

import re

import pytest

from support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ("fastmm", "patches", "kernels", "tests", "benchmarks", "examples")


def quoted(page):
    return re.findall(r"`([^`\s]+)`", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_file_and_heading_that_a_page_points_at_exists(page):
    paths = [name for name in quoted(page) if "/" in name and name.split("/")[0] in FOLDERS]
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_every_name_in_the_design_is_in_the_code():
    files = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
    words = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    names = [name for name in quoted(ROOT / "docs/design.md") if name.isidentifier()]
    assert len(names) > 50 and [name for name in names if name not in words] == []
