"""The snippets of the pages whose subjects have no test of their own for them, and all links."""

import re

import pytest

from tests.support import ROOT, count, snippets

PAGES = ["README.md", "CONTRIBUTING.md", *(f"docs/{each.name}" for each in ROOT.glob("docs/*.md"))]
RUN_HERE = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            "getting-started",
            "behaviour",
            "compiling",
            "replay",
            "serving",
            "slow-steps",
            "frameworks",
        )
    ),
]
RUN_ELSEWHERE = [
    f"docs/{name}.md"
    for name in (
        "architecture",
        "backend",
        "containers",
        "cuda",
        "embeddings",
        "scan",
        "several-machines",
        "xla",
    )
]


@pytest.mark.parametrize("page", RUN_HERE)
def test_snippets_run_on_the_device(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(snippets(page)), {"__name__": __name__})
    assert count("KernelLaunch") > 0


def test_no_snippet_is_left_out():
    assert {page for page in PAGES if snippets(page)} == {*RUN_HERE, *RUN_ELSEWHERE}


def test_the_lowering_that_contributors_are_shown_is_in_the_code():
    code = "".join(path.read_text() for path in ROOT.glob("csrc/operators/*.cpp"))
    blocks = [part for block in snippets("CONTRIBUTING.md", "cpp") for part in block.split("\n\n")]
    assert blocks
    assert [block for block in blocks if "".join(block.split()) not in "".join(code.split())] == []


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    text = re.sub(
        r"```.*?```|`.*?`", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL
    )
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / name if name else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert anchor in ["", *anchors], name


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert {"README.md", *listed} == set(PAGES)
