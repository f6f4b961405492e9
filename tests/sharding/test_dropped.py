"""A rank that frees dropped models does not keep the other ranks waiting."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn

import ignite_zero as zero
from ignite_zero._sharding import dropped
from tests.support.ranks import barrier, rank


class Clock:
    """Stands in for the ``time`` module. Each sleep takes a tenth of a second by this clock, and no real time."""

    def __init__(self):
        self.seconds = 0.0

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += 0.1


def frees_many_models_on_one_rank(is_automatic):
    """Return the seconds that this rank has slept in finalisers."""
    gc.collect()
    gc.disable()
    try:
        for _ in range(12):
            model = nn.Linear(4, 4)
            model.cycle = [model, zero.ZeroOptimizer(model, torch.optim.AdamW(model.parameters()), stage=3)]
        del model
        with mock.patch.object(dropped, "time", Clock()) as clock:
            if rank() == 0:
                with mock.patch.object(gc, "get_threshold", return_value=(-1 if is_automatic else 1 << 30, 10, 10)):
                    gc.collect()
            barrier()  # frees the optimizers' states, which have kept their chunks alive until here
            barrier()
        gc.collect()
    finally:
        gc.enable()
    return clock.seconds


@pytest.mark.parametrize("is_automatic", [False, True], ids=["gc.collect()", "automatic"])
def test_the_waits_for_many_dropped_models_are_bounded_in_sum(ranks, is_automatic):
    seconds_asleep = ranks(2).run(frees_many_models_on_one_rank, is_automatic)
    assert seconds_asleep[0] < 12


def test_a_collection_is_known_to_be_automatic_after_objects_have_been_freed():
    """The first callback frees objects, as another thread may before the library's callback runs."""
    spare = [{number} for number in range(50_000)]
    verdicts = []

    def free_objects(phase, info):
        if phase == "start":
            del spare[-100:]

    def note_verdict(phase, info):
        if phase == "start":
            verdicts.append(dropped._collector.runs_by_itself)

    def allocate():
        return [{number} for number in range(20_000)]

    gc.callbacks.insert(0, free_objects)
    gc.callbacks.append(note_verdict)
    try:
        allocate()
        automatic = set(verdicts)
        gc.collect()
    finally:
        gc.callbacks.remove(free_objects)
        gc.callbacks.remove(note_verdict)
    assert automatic == {True}
    assert verdicts[-1] is False
