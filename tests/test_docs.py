"""The docs' snippets run, their policies load, their commands exist and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
import yaml

from ckptwatch.policy import load_policy
from tests.training import Model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("snippet.py").write_text(
        code.replace("Trainer(callbacks=[CkptWatch()])", "Trainer(callbacks=[CkptWatch()], max_epochs=1)")
    )
    runpy.run_path("snippet.py", {"model": Model()})


@pytest.mark.parametrize("text", blocks("yaml"))
def test_policies(text):
    assert load_policy(yaml.safe_load(text)).to_dict() != load_policy().to_dict()


@pytest.mark.parametrize("text", blocks("console"))
def test_commands_and_flags_exist(text, cli):
    lines = re.findall(r"^\$ (.*)", text, re.MULTILINE)
    assert lines
    for command, rest in re.findall(r"(?:^| )ckptwatch ([a-z-]+)([^|#\n]*)", "\n".join(lines), re.MULTILINE):
        usage = cli(command, "--help")
        assert usage.status == 0
        assert [flag for flag in re.findall(r" (--?[a-z][a-z-]*)", rest) if flag not in usage.out] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
