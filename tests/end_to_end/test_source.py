"""Rules of the source that no linter holds."""

import re
from pathlib import Path

import torch_neuronsim

ROOT = Path(__file__).parents[2]
SOURCE = ["torch_neuronsim", "passes", "codegen", "plugins", "docs", "examples"]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]


def test_private_names_of_torch_stay_in_one_package():
    # ATen's operators may start with an underscore, and a logger's name is only a string.
    private = re.compile(
        r"""(?<![\w."])torch(?!\.ops\b)(\.\w+)*\._[A-Za-z]|^\s*from torch\b\S* import .*\b_[A-Za-z]"""
    )
    files = [path for folder in SOURCE for path in (ROOT / folder).rglob("*.py")]
    users = {path for path in files if any(map(private.search, path.read_text().splitlines()))}
    assert {path.parent for path in users} == {ROOT / "torch_neuronsim" / "_torch"}, users


def test_each_public_name_is_documented():
    listed = (ROOT / "docs" / "api.md").read_text()
    assert not [name for name in torch_neuronsim.__all__ if f"`{name}`" not in listed]
    assert all(getattr(torch_neuronsim, name) for name in torch_neuronsim.__all__)


def test_links_in_the_docs_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert not broken
