"""Telling the other ranks, and the user, what this rank has been waiting for.

A thread enters each wait that lasts in the process group's store. From there a rank learns that a peer needs it at a
meeting, and a rank that has waited for long learns who is missing.
"""

import atexit
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Sequence

from ignite_zero._comm.connection import Connection, Wait
from ignite_zero._comm.missing import LIKELY_CURE, name_ranks

_PERIOD = 0.25  # seconds between two looks, and the least length of a wait that is entered
_LONG_SECONDS = 30.0
_monitors: weakref.WeakSet["WaitMonitor"] = weakref.WeakSet()


class WaitMonitor:
    """Watches the waits on one connection, for as long as that works.

    Attributes:
        meeting: the number of the latest meeting that this rank has gone to.
    """

    def __init__(self, connection: Connection) -> None:
        self.meeting = 0
        self._connection = connection
        self._entry = ""  # this rank's, in the store
        self._explained: Wait | None = None
        self._logged: set[tuple[str, tuple[int, ...]]] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=_watch, args=(weakref.ref(self), self._stopped), name="ignite_zero waits", daemon=True
        )
        if connection.store:
            connection.store.set(_key(connection.rank), "")
            self._thread.start()
            _monitors.add(self)

    def publish(self, label: str | None) -> None:
        """Enter what this rank waits for, or that it does not wait."""
        entry = "" if label is None else f"{self.meeting} {label}"
        if entry != self._entry and self._connection.store:
            self._entry = entry
            self._connection.store.set(_key(self._connection.rank), entry)

    def is_called_by(self, peers: Sequence[int]) -> bool:
        """Return whether one of ``peers`` waits at the meeting that this rank has yet to go to."""
        return any(entry.startswith(f"{self.meeting + 1} ") for entry in self._entries(peers))

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(0.1)

    def look(self) -> bool:
        """Publish or report the current wait, and return whether to look again."""
        connection = self._connection
        if connection.failure:
            return False
        wait = connection.wait or connection.slow_transfer
        seconds = 0.0 if wait is None else time.monotonic() - wait.start
        if wait is None or seconds > _PERIOD:
            self.publish(wait and wait.label)
        if wait is not None and seconds > _LONG_SECONDS and wait != self._explained:
            self._explained = wait
            self._report(wait)
        return True

    def _report(self, wait: Wait) -> None:
        ranks = self._connection.ranks
        missing = [rank for rank, entry in zip(ranks, self._entries(range(len(ranks)))) if not entry]
        if (wait.label, tuple(missing)) in self._logged:  # as when rank 0 validates alone after every epoch
            return
        self._logged.add((wait.label, tuple(missing)))
        if missing:
            cause = f"for {name_ranks(missing)}. {LIKELY_CURE}"
        else:
            cause = "and so have all others. Look for a collective of your own that only some ranks have reached."
        message = "Rank %d has waited over %g s at %s, %s"
        logging.getLogger("ignite_zero").warning(
            message, ranks[self._connection.rank], _LONG_SECONDS, wait.label, cause
        )

    def _entries(self, ranks: Sequence[int]) -> list[str]:
        assert self._connection.store is not None
        return [entry.decode() for entry in self._connection.store.multi_get(list(map(_key, ranks)))]


def _key(rank: int) -> str:
    return f"waiting/{rank}"


def _watch(reference: weakref.ref[WaitMonitor], stopped: threading.Event) -> None:
    with contextlib.suppress(RuntimeError):  # the store is lost, which the wait itself will report
        while not stopped.wait(_PERIOD) and (monitor := reference()) and monitor.look():
            del monitor  # it must be free to go with its process group


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside torch when the interpreter ends can crash the process."""
    for monitor in list(_monitors):
        monitor.stop()
