"""Sphinx's settings. The pages are Markdown that also reads well in the repository."""

import importlib.metadata
import inspect
import os
import re
from pathlib import Path

import ignite_zero

project = "ignite_zero"
release = importlib.metadata.version("ignite-zero")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints_format = "short"
html_theme_options = {"page_width": "1200px", "body_max_width": "none"}

_DOCS = Path(__file__).resolve().parent
_OUTSIDE = {
    "index": _DOCS.parent / "README.md",
    "contributing": _DOCS.parent / "CONTRIBUTING.md",
    "changelog": _DOCS.parent / "CHANGELOG.md",
}


def _fill_in(app, name, source):
    """Fill in the pages that stand for files outside this folder, and list every public name in the reference."""
    source[0] = _relinked(source[0], _DOCS)
    if name in _OUTSIDE:
        contents = source[0].partition("\n")[2] if name == "index" else ""
        source[0] = _relinked(_OUTSIDE[name].read_text(encoding="utf-8"), _DOCS.parent) + contents
    if name == "reference":
        for public in ignite_zero.__all__:
            kind = "autoclass" if inspect.isclass(getattr(ignite_zero, public)) else "autofunction"
            members = "   :members:\n" * (kind == "autoclass")
            source[0] += f"\n## {public}\n\n```{{eval-rst}}\n.. {kind}:: ignite_zero.{public}\n{members}```\n"


def _relinked(text, folder):
    """Links that start in ``folder``, as the manual needs them. It cannot link to a folder."""

    def link(match):
        label, target, anchor = match[1], (folder / match[2]).resolve(), match[3]
        page = next((f"{name}.md" for name, path in _OUTSIDE.items() if path == target), None)
        return label if target.is_dir() else f"[{label}]({page or os.path.relpath(target, _DOCS)}{anchor})"

    return re.sub(r"\[([^\[\]]+)\]\((?!\w+:)([\w./-]+)((?:#[\w-]+)?)\)", link, text)


def setup(app):
    app.connect("source-read", _fill_in)
