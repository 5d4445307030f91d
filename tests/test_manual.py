import re
import runpy

from tests.support.host import ROOT
from tests.support.releases import VERSION

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def test_every_link_in_the_manual_leads_to_a_page_and_a_heading():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (page.parent / (name or page.name), anchor)
        for page in PAGES
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 100
    broken = [(to, at) for to, at in links if not to.exists() or (at and at not in anchors(to))]
    assert broken == []


def test_every_page_is_in_the_readmes_list_and_every_page_that_the_code_names_exists():
    listed = re.findall(r"\]\(([^)#]*\.md)", (ROOT / "README.md").read_text())
    assert set(PAGES) - {ROOT / name for name in listed} == {ROOT / "README.md"}
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("deploy/**/*.yaml")]
    named = {name for file in files for name in re.findall(r"docs/\S+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_tables_of_settings_and_metrics_are_those_of_the_code():
    pages = dict(runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]())
    assert len(pages) == 2
    assert [path for path, text in pages.items() if path.read_text() != text] == [], (
        "make reference"
    )


def test_the_manifests_the_dockerfile_and_the_manual_name_this_version():
    files = [*PAGES, ROOT / "deploy/Dockerfile", *ROOT.glob("deploy/**/*.yaml")]
    tag = r"trtllm-sidecar(?::|\n(?: +newName: .*\n)? +newTag: )(\d[\d.]*\d)"
    named = {(file, found) for file in files for found in re.findall(tag, file.read_text())}
    assert len(named) >= 5
    assert [file for file, found in named if found != VERSION] == []
    assert re.search(r"## (\d\S+)", (ROOT / "CHANGELOG.md").read_text())[1] == VERSION
