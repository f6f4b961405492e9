"""The code in the manual and in the docstrings runs, and the package works once it is installed."""

import ast
import dataclasses
import doctest
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import ignite_zero as zero
from ignite_zero import _cli
from tests.support.ranks import CONTEXT

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
FILLED_IN_BY_SPHINX = {"index.md", "reference.md", "changelog.md", "contributing.md"}


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub and Sphinx make of a page's headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE):
        without_links = re.sub(r"\]\(.*?\)", "", heading)
        anchors.add(re.sub(r"[^\w -]", "", without_links).lower().replace(" ", "-"))
    return anchors


def run_page(page, folder):
    os.chdir(folder)
    namespace = {"__name__": "page"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


def check_that_the_page_runs(page, folder):
    process = CONTEXT.Process(target=run_page, args=(page, folder))
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    check_that_the_page_runs(page, tmp_path)


def test_the_commands_for_export_work_on_the_tutorials_checkpoint(tmp_path, monkeypatch):
    check_that_the_page_runs(DOCS / "getting-started.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    (commands,) = blocks(DOCS / "export.md", "sh")
    for command in commands.splitlines():
        program, *arguments = shlex.split(command, comments=True)
        assert program == "ignite-zero"
        assert _cli.main(arguments) == 0
    assert (tmp_path / "weights.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w.-]+)", text_of(README)))
    assert listed == {page.name for page in DOCS.glob("*.md")} - FILLED_IN_BY_SPHINX


def test_the_page_of_names_has_every_name_and_setting():
    first_cells = re.findall(r"^\| (.*?) \|", text_of(DOCS / "interface.md"), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)", " ".join(first_cells)))
    settings = {field.name for field in dataclasses.fields(zero.ZeroConfig)}
    assert (set(zero.__all__) | settings) - listed == set()


def test_the_error_messages_in_the_manual_are_the_packages():
    strings = []
    for path in (ROOT / "ignite_zero").rglob("*.py"):
        for node in ast.walk(ast.parse(text_of(path))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.append(node.value)
    messages = re.findall(r"^\| `(.*?)` \|", text_of(DOCS / "limits.md"), re.MULTILINE)
    assert messages
    for message in messages:
        for fragment in message.split("..."):
            assert any(fragment.strip() in string for string in strings), message


def test_the_readme_shows_the_small_example():
    example = (ROOT / "examples" / "quickstart.py").read_text()
    assert blocks(README)[0] in example
    assert example.count("\n") < 60


@pytest.mark.parametrize("name", zero.__all__)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"torch": torch, "zero": zero, **vars(zero)}
    runner = doctest.DocTestRunner()
    assert getattr(zero, name).__doc__
    for test in doctest.DocTestFinder().find(getattr(zero, name), name, globs=namespace):
        runner.run(test)
    assert runner.failures == 0


def modules_under(folder):
    return {path.relative_to(folder) for path in folder.glob("ignite_zero/**/*.py")}


def test_a_wheel_runs_the_small_example_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name in ("ignite_zero", "setup.cfg", "pyproject.toml", "README.md"):
        (source / name).symlink_to(ROOT / name)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert modules_under(tmp_path / "site") == modules_under(ROOT)
    assert (tmp_path / "site" / "ignite_zero" / "py.typed").exists()
    output = subprocess.run(
        [sys.executable, ROOT / "examples" / "quickstart.py", "1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "trained for 1 epochs" in output.stdout
