"""Saving, comparing and damaging checkpoints, of any model."""

import copy
import os

import torch
from ignite.engine import Engine
from ignite.handlers import DiskSaver

import ignite_zero as zero
from tests.support.ranks import barrier

SAVERS = ("disk", "sharded")


def saver(kind, folder, **options):
    """Return a saver of the kind ``"disk"``, ``"sharded"`` or ``"async"``. ``options`` are for ``DiskSaver``."""
    if kind == "disk":
        return DiskSaver(folder, require_empty=False, **options)
    return zero.ShardedSaver(folder, asynchronous=kind == "async")


def engine_at(iteration, **metrics):
    """Return an engine that seems to be at ``iteration``, with the given metrics."""
    engine = Engine(lambda engine, batch: None)
    engine.state.iteration = iteration
    engine.state.metrics = metrics
    return engine


def save(checkpoint, iteration, **metrics):
    """Call a ``Checkpoint`` as an engine would, wait for the write, and return the path of its last checkpoint."""
    checkpoint(engine_at(iteration, **metrics))
    if hasattr(checkpoint.save_handler, "wait"):
        checkpoint.save_handler.wait()
    return checkpoint.last_checkpoint


def save_pair(pair, folder, kind):
    """Save the sharded side of a ``Pair``, and return the path."""
    return save(zero.Checkpoint({"model": pair.model, "optimizer": pair.optimizer}, saver(kind, folder)), 0)


def resumed(first, second, folder, kind):
    """Return the ``Pair`` ``second`` as the continuation of ``first``. Its sharded side goes through a checkpoint."""
    path = save_pair(first, folder, kind)
    zero.Checkpoint.load_objects({"model": second.model, "optimizer": second.optimizer}, path)
    second.plain = first.plain
    second.plain_optimizer = first.plain_optimizer
    return second


def listing(folder):
    """Return the sorted names in ``folder``, read while no rank changes it. All ranks must call this."""
    barrier()
    names = sorted(os.listdir(folder))
    barrier()
    return names


def snapshot(**objects):
    """Return a copy of each object's ``state_dict()``, by name."""
    return {name: copy.deepcopy(stateful.state_dict()) for name, stateful in objects.items()}


def assert_state(found, expected, exact=False):
    """Assert that two snapshots have the same ``"model"``, and the same ``"optimizer"`` if ``found`` has one."""
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(dict(found["model"]), dict(expected["model"]), **tolerance)
    if "optimizer" in found:
        torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"], **tolerance)
        assert found["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]


def flip(path, position):
    """Flip one bit of the byte at ``position`` in a file. A second call repairs the file."""
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 4]))


def flip_weight(path, tensor):
    """Flip a bit in a checkpoint's copy of a contiguous tensor, and return the file that holds it."""
    needle = tensor.detach().numpy().tobytes()[:8]
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    file = next(file for file in files if needle in file.read_bytes())
    flip(file, file.read_bytes().index(needle))
    return file


class Holder:
    """An object whose ``state_dict()`` is whatever it was given."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Crash(Exception):
    """Ends a run without its closing events, as a killed job ends."""


def crash():
    """Raise ``Crash``. This is meant as an event handler."""
    raise Crash
