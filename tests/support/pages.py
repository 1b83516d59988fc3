"""Reads the docs, so that tests can run their examples."""

from tests.support.system import ROOT


def section(page, heading):
    """The text under a second-level heading, up to the next one."""
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].partition("\n## ")[0]
