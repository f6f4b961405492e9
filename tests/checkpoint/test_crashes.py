"""The writer is stopped at each file operation of a save in turn. The old checkpoint or the new one is always whole."""

import errno
import itertools
import os
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ignite_zero as zero
from ignite_zero._storage.local import Sink
from tests.support.checkpoints import listing, save, saver
from tests.support.logs import ignoring, no_warnings
from tests.support.marks import all_savers
from tests.support.ranks import CONTEXT

AUDITED = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")


class Saboteur:
    """Sees this process's file operations through the interpreter's audit events, and acts before one of them."""

    def __init__(self):
        self.action = None
        self.log = []
        self.installed = False

    def arm(self, folder, number, action):
        self.folder = str(folder)
        self.number = number
        self.action = action
        self.log = []
        if not self.installed:
            self.installed = True
            sys.addaudithook(self.audit)
            fsync = os.fsync
            write = Sink._write
            os.fsync = lambda fd: self.before("fsync", os.readlink(f"/proc/self/fd/{fd}")) or fsync(fd)
            Sink._write = lambda sink, piece: self.before_write(sink, piece) or write(sink, piece)

    def audit(self, event, arguments):
        if self.action and event in AUDITED and (event != "open" or self.folder in str(arguments[0])):
            self.before(event, str(arguments[0]))

    def before_write(self, sink, piece):
        """At the start of a file, and every few thousand bytes."""
        if not sink.size or sink.size // 8000 != (sink.size + len(piece)) // 8000:
            self.before("write", str(sink._path))

    def before(self, event, path):
        if self.action:
            self.log.append((event, path))
            if len(self.log) == self.number:
                self.action()

    def disarm(self):
        self.action = None
        return len(self.log) >= self.number


SABOTEUR = Saboteur()


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fill(model, value):
    model.load_state_dict({"weight": torch.full((20, 20), value), "bias": torch.full((20,), value)})


def checkpoint_of(model, kind, folder, pattern):
    return zero.Checkpoint({"model": model}, saver(kind, folder), filename_pattern=pattern)


def sharded_model():
    return zero.shard(nn.Linear(20, 20), param_persistence_threshold=0, shared_memory=False)


def check_survivor(kind, folder, pattern):
    """Resume as a new run would, save again, and return which checkpoint was found."""
    model = nn.Linear(20, 20)
    checkpoint = checkpoint_of(model, kind, folder, pattern)
    with no_warnings(), ignoring(".*world size"):
        assert checkpoint.resume() is not None
    values = torch.cat([model.weight.flatten(), model.bias]).unique().tolist()
    assert values in ([1.0], [2.0])
    save(checkpoint, 3)
    assert listing(folder) == [pattern or "model_3.pt"]
    return values[0]


def fail_everywhere(kind, root, pattern, victim):
    model = sharded_model()
    outcomes = []
    for number in itertools.count(1):
        folder = root / str(number)
        checkpoint = checkpoint_of(model, kind, folder, pattern)
        fill(model, 1.0)
        save(checkpoint, 1)
        fill(model, 2.0)
        SABOTEUR.arm(folder, number, no_space if dist.get_rank() == victim else None)
        try:
            with ignoring(".*could not be deleted"):
                save(checkpoint, 2)
            failed = False
        except OSError as error:
            failed = error.errno == errno.ENOSPC
            assert failed
        hit = torch.tensor(float(SABOTEUR.disarm()))
        dist.all_reduce(hit)
        outcomes.append((failed, check_survivor(kind, folder, pattern)))
        if not hit:
            return outcomes


@pytest.mark.parametrize(
    ("kind", "pattern", "victim"),
    [("disk", None, 0), ("disk", "last.pt", 0), ("sharded", "last.pt", 0), ("sharded", None, 1), ("async", None, 0)],
)
def test_an_error_at_any_file_operation_leaves_a_whole_checkpoint(kind, pattern, victim, ranks, tmp_path):
    first, second = ranks(2).run(fail_everywhere, kind, tmp_path, pattern, victim)
    assert first == second
    assert len(first) > 5
    assert (True, 1.0) in first
    assert first[-1] == (False, 2.0)
    assert (False, 1.0) not in first  # A save that raised nothing is the one that is found.


def rank_to_kill(rank, size, kind, folder, pattern, number, victim):
    if size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=size)
    model = sharded_model()
    checkpoint = checkpoint_of(model, kind, folder, pattern)
    fill(model, 1.0)
    save(checkpoint, 1)
    fill(model, 2.0)
    if rank == victim:
        SABOTEUR.arm(folder, number, lambda: os.kill(os.getpid(), signal.SIGKILL))
    save(checkpoint, 2)


def kill_everywhere(kind, root, pattern, size, victim):
    """Return the value that survives a kill at each operation. Call this in a process of its own, which forks ranks."""
    torch.set_num_threads(1)
    save(checkpoint_of(nn.Linear(20, 20), kind, root / "warm-up", pattern), 1)
    found = []
    for number in itertools.count(1):
        children = []
        for rank in range(size):
            children.append(os.fork())
            if not children[-1]:
                try:
                    rank_to_kill(rank, size, kind, root / str(number), pattern, number, victim)
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(children.pop(victim), 0)[1])
        for child in children:  # As torchrun would.
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        assert status in (0, -signal.SIGKILL)
        found.append(check_survivor(kind, root / str(number), pattern))
        if status == 0:
            return found


@pytest.fixture(scope="module")
def forker():
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        yield pool


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("kind", "pattern", "size", "victim"),
    [
        ("disk", None, 1, 0),
        ("disk", "last.pt", 1, 0),
        ("sharded", "last.pt", 2, 0),
        ("sharded", None, 2, 1),
        ("async", None, 1, 0),
    ],
)
def test_sigkill_at_any_file_operation_leaves_a_whole_checkpoint(kind, pattern, size, victim, forker, tmp_path):
    found = forker.submit(kill_everywhere, kind, tmp_path, pattern, size, victim).result(300)
    assert len(found) > 5
    assert found[0] == 1.0
    assert found[-1] == 2.0
    assert found == sorted(found)


def operations(kind, folder):
    checkpoint = checkpoint_of(nn.Linear(20, 20), kind, folder, None)
    save(checkpoint, 1)
    SABOTEUR.arm(folder, 0, no_space)
    save(checkpoint, 2)
    SABOTEUR.disarm()
    return [(event, os.path.basename(path)) for event, path in SABOTEUR.log]


@all_savers
def test_everything_is_flushed_before_the_commit_and_the_commit_before_the_deletion(kind, ranks, tmp_path):
    """A kill cannot show this, since the system's cache survives it. A power cut would."""
    log = ranks(1).run(operations, kind, tmp_path)[0]
    commit = next(at for at, (event, name) in enumerate(log) if event == "os.rename" and "model_2.pt.partial" in name)
    deletion = next(at for at, (event, name) in enumerate(log) if event != "open" and name == "model_1.pt")
    written = {name for event, name in log if event == "write"} | {log[commit][1]}
    assert written <= {name for event, name in log[:commit] if event == "fsync"}
    assert ("fsync", tmp_path.name) in log[commit:deletion]
