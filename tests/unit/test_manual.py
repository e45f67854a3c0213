"""The manual's examples are run, and must print what it says they print."""

import re
import shlex
import shutil

import click
import pytest

from dispatchdbg.cli.main import commands
from dispatchdbg.model.findings import FindingKind
from tests import support

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in pages
        for number, text in enumerate(re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text()))
    ]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for folder in ("examples", "traces"):
        shutil.copytree(support.ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("block", blocks("console"))
def test_commands(clone, block):
    for command, shown in re.findall(r"(?m)^\$ dispatchdbg (.*)\n((?:[^$].*\n)*)", block):
        done = support.cli(*shlex.split(command))
        assert done.returncode != 2, done.stderr
        assert re.search("(?s:.*)".join(map(re.escape, shown.split("...\n"))), done.stdout + done.stderr), done


@pytest.mark.parametrize(
    "block", blocks("python", [page for page in PAGES if page.stem in ("reference", "format", "values")])
)
def test_python(clone, block, capsys):
    exec(block, {})
    assert "assert" in block or len(capsys.readouterr().out.splitlines()) > 1


@pytest.mark.parametrize("page", [*PAGES, support.ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(
        r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.is_file()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    assert page.name == "README.md" or f"({page.relative_to(support.ROOT)}" in PAGES[0].read_text()


def test_the_reference_has_every_command_option_and_kind():
    text = (support.ROOT / "docs" / "reference.md").read_text().replace("_", "-")
    flags = [
        option.opts[-1].lstrip("-")
        for name in ("run", "bisect")
        for option in commands.commands[name].params
        if isinstance(option, click.Option)
    ]
    assert [word for word in (*commands.commands, *flags, *FindingKind) if word not in text] == []
