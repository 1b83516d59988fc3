"""The docs agree with the code, and their links lead somewhere."""

import re
import sqlite3
from contextlib import closing

import pytest

from tests.docs import reference
from tests.support.deployment import command
from tests.support.pages import section
from tests.support.system import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TEXT_SUFFIXES = ".py", ".c", ".h", ".js", ".json", ".yml", ".yaml", ".md"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(folder, link):
    path, _, anchor = link.partition("#")
    return (folder / path).exists() and (not anchor or anchor in anchors(folder / path))


def test_the_reference_is_what_the_code_gives():
    assert reference.PAGE.read_text() == reference.render(), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in links if not leads_somewhere(page.parent, link)] == []


def test_every_page_that_the_code_names_exists():
    folders = "engine", "gateway", "kernels", "migrations", "ops", "tests", "verify"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in TEXT_SUFFIXES]
    named = {link for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert [link for link in named if not leads_somewhere(ROOT, link)] == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_error_code_is_explained():
    source = "".join(file.read_text() for file in (ROOT / "gateway").rglob("*.py"))
    codes = set(re.findall(r'(?:ApiError\(\s*\d+,|unavailable\()\s*"(\w+)"', source))
    assert len(codes) > 20
    assert codes - set(re.findall(r"`(\w+)`", section("api.md", "Errors"))) == set()


@pytest.mark.parametrize("view", ["page_events", "responses", "exposures", "admin_actions"])
def test_every_column_of_a_view_is_explained(view, tmp_path):
    assert command("tenants", "create", "acme", "--data-dir", tmp_path).status == 0
    with closing(sqlite3.connect(tmp_path / "tenure.db")) as database:
        columns = {name for name, *_ in database.execute(f"SELECT * FROM {view}").description}
    assert columns - set(re.findall(r"`(\w+)`", section("audit-log.md", f"`{view}`"))) == set()
