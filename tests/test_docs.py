"""The manual's examples, run page by page in an empty folder."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mxemu.units.architectures import ARCHITECTURES
from mxemu.units.evidence import Counts

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")
MATCHING = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks_of(page, *languages):
    return [block for block in BLOCK.findall(page.read_text(encoding="utf-8")) if block[0] in languages]


def name_of(page):
    return page.name


def run_python(source, names, page):
    test = doctest.DocTestParser().get_doctest(source, names, page.name, str(page), 0)
    report = []
    outcome = doctest.DocTestRunner(optionflags=MATCHING).run(test, out=report.append, clear_globs=False)
    assert outcome.attempted and not outcome.failed, "".join(report)
    names.update(test.globs)


def run_commands(source):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "COLUMNS": "110", "NO_COLOR": "1"}
    commands = COMMAND.findall(source)
    assert commands, f"no command in:\n{source}"
    for command, shown in commands:
        done = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment)
        printed = done.stdout + done.stderr if done.returncode else done.stdout
        assert doctest.OutputChecker().check_output(shown, printed, MATCHING), f"$ {command}\n{printed}"
        assert shown or done.returncode == 0, f"$ {command} failed"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "pycon", "console")], ids=name_of)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, source in blocks_of(page, "pycon", "console"):
        if language == "pycon":
            run_python(source, names, page)
        else:
            run_commands(source)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in LINK.findall(BLOCK.sub("", page.read_text(encoding="utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_counts_are_the_evidence():
    readme = PAGES[0].read_text(encoding="utf-8").lower()
    for chip in ARCHITECTURES.values():
        counts = Counts.summed(unit.evidence for unit in chip.units)
        row = (
            rf"\| {chip.name.replace('-', ' ')} \|.*\| {counts.raw:,} \| {counts.stated + counts.paper:,} \|"
        )
        assert re.search(row, readme), chip.name
