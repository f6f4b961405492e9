"""The code in the manual and in the docstrings runs, and the package works once it is installed."""

import doctest
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import ignite_zero as zero
from tests.support.ranks import CONTEXT

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    os.chdir(folder)
    namespace = {"__name__": "page"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    process = CONTEXT.Process(target=run_page, args=(page, tmp_path))
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_shows_the_small_example():
    example = (ROOT / "examples" / "quickstart.py").read_text()
    assert blocks(PAGES[0])[0] in example and example.count("\n") < 60


@pytest.mark.parametrize("name", zero.__all__)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, runner = {"torch": torch, "zero": zero, **vars(zero)}, doctest.DocTestRunner()
    assert getattr(zero, name).__doc__
    for test in doctest.DocTestFinder().find(getattr(zero, name), name, globs=namespace):
        runner.run(test)
    assert runner.failures == 0


def test_a_wheel_runs_the_small_example_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name in ("ignite_zero", "setup.cfg", "pyproject.toml", "README.md"):
        (source / name).symlink_to(ROOT / name)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    shipped, written = (
        {path.relative_to(top) for path in top.glob("ignite_zero/**/*.py")} for top in (tmp_path / "site", ROOT)
    )
    assert shipped == written and (tmp_path / "site" / "ignite_zero" / "py.typed").exists()
    output = subprocess.run(
        [sys.executable, ROOT / "examples" / "quickstart.py", "1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "trained for 1 epochs" in output.stdout
