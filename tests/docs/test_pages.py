"""The manual's links lead somewhere, and it leaves nothing out. run_examples.py runs its examples."""

import re

from pages import MANUAL, ROOT, anchors, links, prose

from fedsim.settings import algorithms

OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", ROOT / "tests/standin/README.md"]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading():
    local = [(page, link) for page in MANUAL + OTHER_PAGES for link in links(page) if "://" not in link]
    assert local
    assert [f"{page.name}: {link}" for page, link in local if not leads_somewhere(page, link)] == []


def test_the_pages_that_messages_and_comments_name_exist():
    files = [*ROOT.glob("fedsim/**/*.py"), *ROOT.glob("configs/*.toml"), *ROOT.glob("benchmarks/**/*.py")]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    named = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text))
    assert named
    assert [link for link in named if not leads_somewhere(ROOT / "README.md", link)] == []


def test_the_readme_links_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(MANUAL[1:]) - linked == set()


def test_every_algorithm_is_on_the_algorithms_page():
    named = set(re.findall(r"`(\w+)`", prose(ROOT / "docs/algorithms.md")))
    assert set(algorithms.shipped()) - named == set()
