"""Ignite's private names are checked on import, and used in one file."""

import re
import runpy
from pathlib import Path

import pytest
from ignite.engine import DeterministicEngine, Engine
from ignite.handlers import Checkpoint, DiskSaver

from ignite_zero import _ignite


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Engine, "_fire_event"),
        (Engine, "_is_done"),
        (DeterministicEngine, "_from_iteration"),
        (Checkpoint, "_compare_fn"),
        (DiskSaver, "_save_func"),
    ],
)
def test_an_ignite_without_a_method_is_refused_on_import(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=rf"does not support pytorch-ignite \S+: {owner.__name__} has no {name}"):
        runpy.run_path(_ignite.__file__)


def test_an_ignite_without_an_attribute_is_refused_on_import(monkeypatch):
    monkeypatch.setattr("ignite.metrics.EpochMetric", type("EpochMetric", (), {"reset": lambda self: self._rows}))
    with pytest.raises(ImportError, match="EpochMetric has no _predictions"):
        runpy.run_path(_ignite.__file__)


def test_no_other_file_of_the_handlers_uses_those_names():
    source = Path(_ignite.__file__)
    names = "|".join(re.findall(r'"(_[a-z]\w+)"', source.read_text()))
    for file in (source.parent / "_handlers").rglob("*.py"):
        assert not re.findall(rf'[."]({names})\b', file.read_text()), file
