"""Decorators that say where a test runs, and for which stages and savers."""

import contextlib
import functools
import inspect
import itertools
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from ignite_zero._cpu import mapped
from tests.support import simulated
from tests.support.checkpoints import SAVERS
from tests.support.ranks import Ranks
from tests.support.transports import TRANSPORTS
from tests.support.truth import STAGES

every_stage = pytest.mark.parametrize("stage", STAGES)
every_transport = pytest.mark.parametrize("transport", TRANSPORTS)
both_savers = pytest.mark.parametrize("kind", SAVERS)
all_savers = pytest.mark.parametrize("kind", (*SAVERS, "async"))


def on_ranks(*sizes, stages=(1, 2, 3), map_too=False, devices=("cpu",), check_races=True, fresh=False, deadline=180):
    """Make a function into a test whose body runs on every rank, once for each number of ranks in ``sizes``.

    The function's arguments are pytest's parameters and fixtures, such as ``tmp_path``. They are pickled, so choose a
    lambda by its key in a table. Put other decorators above this one. Two arguments are filled in here:

    - ``settings`` is ``STAGES[stage]`` for each of ``stages``. With ``stages=()``, it is left to pytest.
    - ``device`` is each of ``devices``: ``"cpu"``, ``"sim"``, or ``"cuda"``, which runs under ``-m gpu``.

    Args:
        map_too: run stage 3 once more with its small chunks mapped between the ranks, as large ones are.
        check_races: on ``sim``, start with a reset device, and fail if a wait between streams was missing.
        fresh: start new processes, for a test that needs untouched ones or spoils them.
        deadline: the seconds after which a rank counts as hanging.
    """

    def decorate(function):
        wanted = inspect.signature(function).parameters
        fills_settings = "settings" in wanted and bool(stages)
        setups = _setups(sizes, stages if fills_settings else [None], devices, map_too)

        @functools.wraps(function)
        def test(ranks, rank_setup, **arguments):
            if fills_settings:
                arguments["settings"] = STAGES[rank_setup.stage]
            if "device" in wanted:
                arguments["device"] = rank_setup.device
            with contextlib.ExitStack() as stack:
                if fresh:
                    group = stack.enter_context(Ranks(*_group_arguments(rank_setup)))
                else:
                    group = ranks(*_group_arguments(rank_setup))
                group.run(_run_on_one_rank, function, arguments, rank_setup, check_races, deadline=deadline)

        filled = {"device", "settings"} if fills_settings else {"device"}
        from_pytest = ["ranks", "rank_setup", *(name for name in wanted if name not in filled)]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in from_pytest]
        )
        _keep_importable(function)
        return pytest.mark.parametrize("rank_setup", setups)(test)

    return decorate


class _Setup(NamedTuple):
    """One way in which ``on_ranks`` runs a function."""

    size: int
    stage: int | None
    device: str
    maps_small_chunks: bool = False

    def as_parameter(self):
        """Return pytest's parameter, with an id such as ``2_ranks-stage_3-sim``."""
        words = ["1_rank" if self.size == 1 else f"{self.size}_ranks"]
        if self.stage:
            words.append(f"stage_{self.stage}")
        if self.maps_small_chunks:
            words.append("mapped")
        if self.device != "cpu":
            words.append(self.device)
        return pytest.param(self, id="-".join(words), marks=[pytest.mark.gpu] if self.device == "cuda" else [])


def _setups(sizes, stages, devices, map_too):
    """Return pytest's parameters for all combinations."""
    setups = []
    for size, stage, device in itertools.product(sizes, stages, devices):
        setups.append(_Setup(size, stage, device))
        if map_too and stage == 3 and size > 1:
            setups.append(_Setup(size, stage, device, maps_small_chunks=True))
    return [setup.as_parameter() for setup in setups]


def _group_arguments(setup):
    """Return the arguments of ``Ranks`` for a setup."""
    if setup.device == "sim":
        return setup.size, simulated.BACKEND, simulated.install
    if setup.device == "cuda" and setup.size <= torch.cuda.device_count():  # NCCL refuses two ranks on one GPU.
        return setup.size, "nccl"
    return setup.size, "gloo"


def _keep_importable(function):
    """Store ``function`` under a private name, by which the ranks unpickle it. Its own name goes to the test."""
    function.__name__ = f"_{function.__name__}"
    function.__qualname__ = function.__name__
    setattr(sys.modules[function.__module__], function.__name__, function)


def _run_on_one_rank(function, arguments, setup, check_races):
    """Call the body of a test, with the patches and checks that its setup asks for."""
    with contextlib.ExitStack() as stack:
        if setup.maps_small_chunks:
            stack.enter_context(mock.patch.multiple(mapped, _SMALLEST_BYTES=0, _PAUSE_GATHERS=1))
        if setup.device == "sim" and check_races:
            stack.enter_context(simulated.without_races())
        function(**arguments)
