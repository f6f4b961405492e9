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

SIZES = (2, 2, 2, 2, 1, 3, 3, 4)  # numbers of ranks, each as often as it should be drawn
_DEADLINE = 60  # seconds for a program, which is twice its timeout


def check(ranks, folder, program, fault=contextlib.nullcontext):
    """Return the named error that the program has ended in on all ranks, or ``None``."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        outcomes = ranks(program["ranks"]).run(run, program, Path(scratch), fault, deadline=_DEADLINE)
    assert len(set(outcomes)) == 1, f"The ranks ended differently: {outcomes}"
    return outcomes[0]


def for_programs(function, count, seed, sizes=SIZES, shrink=True):
    """Call ``function`` with each of ``count`` programs, until it raises."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(sizes))
    def call(program):
        hypothesis.note(json.dumps(program))
        function(program)

    call()


def search(ranks, folder, count, seed, fault=contextlib.nullcontext, shrink=True):
    """Return how often each outcome has come. Raise for a program that differs from plain PyTorch."""
    outcomes = collections.Counter()
    for_programs(lambda program: outcomes.update([check(ranks, folder, program, fault)]), count, seed, shrink=shrink)
    return outcomes
