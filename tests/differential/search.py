"""Draws programs, and has live ranks run each."""

import collections
import contextlib
import json
import tempfile
from pathlib import Path

import hypothesis
from hypothesis import Phase

from tests.differential.programs import programs
from tests.differential.run import run


def check(ranks, folder, program, fault=contextlib.nullcontext):
    """Returns the named error that the program has ended in on all ranks, or ``None``."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        outcomes = ranks(program["ranks"]).run(run, program, Path(scratch), fault, deadline=100)
    assert len(set(outcomes)) == 1, f"The ranks ended differently: {outcomes}"
    return outcomes[0]


def search(ranks, folder, count, seed, fault=contextlib.nullcontext, shrink=True):
    """Raises for a program that differs from plain PyTorch. Otherwise it returns how often each outcome came."""
    outcomes = collections.Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs)
    def each(program):
        hypothesis.note(json.dumps(program))
        outcomes[check(ranks, folder, program, fault)] += 1

    each()
    return outcomes
