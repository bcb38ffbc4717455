"""What the pages point to exists."""

import re

import pytest

from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TOP_FOLDERS = "charts|cli|common|device-plugin|e2e|examples|libs|node-agent|operator|scripts"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(folder, link):
    path, _, anchor = link.partition("#")
    return (folder / path).exists() and (not anchor or anchor in anchors(folder / path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    links = [page.name + link if link.startswith("#") else link for link in links]
    paths = re.findall(rf"`((?:{TOP_FOLDERS})/[\w./-]*)`", prose(page))
    broken = [link for link in links if not leads_somewhere(page.parent, link)]
    broken += [path for path in paths if not (ROOT / path).exists()]
    assert not broken
