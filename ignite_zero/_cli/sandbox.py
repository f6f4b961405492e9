"""Opening a checkpoint in a child process first, under limits on time and memory.

A pickle of a few bytes can ask for endless memory, endless hashing or more stack than there is, in more ways than can
be listed, and inside calls that Python cannot interrupt. The child dies of it, and the command reports one line.
"""

import argparse
import os
import pickle
import re
import resource
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from ignite_zero._checkpoint.formats.common import DamagedCheckpoint, OpenCheckpoint, damaged
from ignite_zero._checkpoint.formats.reader import open_checkpoint
from ignite_zero._cli.text import one_line
from ignite_zero._sizes import format_bytes
from ignite_zero._storage import storage_at
from ignite_zero._storage.url import Location

T = TypeVar("T")
_ERRORS = (DamagedCheckpoint, ValueError, OSError)
# Any checkpoint gets _SECONDS and _MEMORY, and more of each in proportion to its size.
_SECONDS = 1.5
_BYTES_PER_SECOND = 4 << 20
_MEMORY = 150 << 20
_MEMORY_PER_BYTE = 2


def add_no_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-limits", action="store_true", help="let opening the checkpoint take any time and memory")


def open_within_limits(
    path: Location, study: Callable[[OpenCheckpoint], T], no_limits: bool
) -> tuple[OpenCheckpoint, T]:
    """Return the checkpoint and the result of ``study``, which may read its structure and must change nothing."""
    if not no_limits:
        _try_in_child(path, study)
    return _open(path, study)


def _open(path: Location, study: Callable[[OpenCheckpoint], T]) -> tuple[OpenCheckpoint, T]:
    try:
        opened = open_checkpoint(path)
        return opened, study(opened)
    except (ValueError, OSError, MemoryError):
        raise
    except Exception as error:
        raise damaged(path, f"it is not laid out as a checkpoint ({type(error).__name__}: {error})") from None


def _try_in_child(path: Location, study: Callable[[OpenCheckpoint], object]) -> None:
    """Open the checkpoint in a child process. Raise the child's error, or a refusal if the child hits a limit."""
    size = storage_at(path).total_size()
    seconds = _SECONDS + size / _BYTES_PER_SECOND
    memory = _MEMORY + _MEMORY_PER_BYTE * size
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        _run_child(write_end, path, study, seconds, memory)
    os.close(write_end)
    try:
        with open(read_end, "rb") as pipe:
            report = pipe.read()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if not report:
        raise ValueError(
            f"{path} is refused: it cannot be opened within {seconds:.1f} s and {format_bytes(memory)}, the limits for "
            f"a checkpoint of {format_bytes(size)}. If you trust it, pass --no-limits."
        )
    error = pickle.loads(report)
    if error is not None:
        raise error


def _run_child(
    pipe: int, path: Location, study: Callable[[OpenCheckpoint], object], seconds: float, memory: int
) -> NoReturn:
    """Write ``None`` or the error to the pipe, and nothing at all if a limit is hit."""
    try:
        outcome = None
        try:
            path.exists()  # Connecting to a store does not count.
            _limit_child(memory)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            opened, _ = _open(path, study)
            for open_box in opened.box_openers:
                signal.setitimer(signal.ITIMER_PROF, _SECONDS)
                open_box()
        except (ValueError, OSError) as error:
            kind = next(kind for kind in _ERRORS if isinstance(error, kind))  # A subclass may not survive a pickle.
            outcome = kind(one_line(error))
        os.write(pipe, pickle.dumps(outcome))
    finally:
        os._exit(0)


def _limit_child(memory: int) -> None:
    """Let this process take ``memory`` bytes more, and have it die quietly when its timer runs out."""
    torch.set_num_threads(1)  # A fork does not have its parent's threads.
    # Standard error is closed off: warnings come again from the parent, and a crash needs no report.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    held_kilobytes = int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    existing_limits = [limit for limit in resource.getrlimit(resource.RLIMIT_DATA) if limit != resource.RLIM_INFINITY]
    limit = min([held_kilobytes * 1024 + memory, *existing_limits])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
