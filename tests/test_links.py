import re

from tests.support.host import ROOT


def test_every_link_in_the_manual_leads_to_a_page_and_a_heading():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (page.parent / (name or page.name), anchor)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 100
    broken = [(to, at) for to, at in links if not to.exists() or (at and at not in anchors(to))]
    assert broken == []
