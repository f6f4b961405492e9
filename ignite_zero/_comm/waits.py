"""Telling the other ranks, and the user, what this rank has been waiting for.

A thread writes each wait of over ``_PERIOD`` to the process group's store. From there a rank learns that a peer needs
it at a meeting, and a rank that has waited for long learns who is missing.
"""

import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Sequence

from ignite_zero._comm.connection import Connection, Wait
from ignite_zero._comm.missing import LIKELY_CURE, name_ranks
from ignite_zero._comm.threads import PollingThread

_PERIOD = 0.25  # seconds between two looks, and the least length of a wait that is published
_LONG_SECONDS = 30.0


class WaitMonitor:
    """Watches this rank's waits on one connection, until the connection fails.

    Attributes:
        meeting: the number of the latest meeting that this rank has gone to.
    """

    def __init__(self, connection: Connection) -> None:
        self.meeting = 0
        self._connection = connection
        self._entry = ""  # this rank's entry in the store
        self._last_long_wait: Wait | None = None
        self._logged: set[tuple[str, tuple[int, ...]]] = set()  # the label and the missing ranks of each warning
        self._thread = PollingThread("waits", functools.partial(_watch, weakref.ref(self)))
        if connection.store:
            connection.store.set(_key(connection.rank), "")
            self._thread.start()

    def publish(self, label: str | None) -> None:
        """Write to the store what this rank waits for. ``None`` says that it does not wait."""
        entry = "" if label is None else f"{self.meeting} {label}"
        if entry != self._entry and self._connection.store:
            self._entry = entry
            self._connection.store.set(_key(self._connection.rank), entry)

    def is_called_by(self, peers: Sequence[int]) -> bool:
        """Return whether one of ``peers`` waits at the meeting that this rank has yet to go to."""
        return any(entry.startswith(f"{self.meeting + 1} ") for entry in self._entries(peers))

    def stop(self) -> None:
        self._thread.stop()

    def look(self) -> bool:
        """Publish or report the current wait, and return whether to look again."""
        connection = self._connection
        if connection.failure:
            return False
        wait = connection.wait or connection.slow_transfer
        if wait is None:
            self.publish(None)
            return True
        seconds = time.monotonic() - wait.start
        if seconds > _PERIOD:
            self.publish(wait.label)
        if seconds > _LONG_SECONDS and wait != self._last_long_wait:
            self._last_long_wait = wait
            self._report(wait)
        return True

    def _report(self, wait: Wait) -> None:
        """Log a long wait, with the ranks that are not waiting themselves."""
        ranks = self._connection.ranks
        entries = self._entries(range(len(ranks)))
        missing = tuple(rank for rank, entry in zip(ranks, entries) if not entry)
        if (wait.label, missing) in self._logged:  # as when rank 0 validates alone after every epoch
            return
        self._logged.add((wait.label, missing))
        if missing:
            cause = f"for {name_ranks(missing)}. {LIKELY_CURE}"
        else:
            cause = "and so have all others. Look for a collective of your own that only some ranks have reached."
        logging.getLogger("ignite_zero").warning(
            "Rank %d has waited over %g s at %s, %s", ranks[self._connection.rank], _LONG_SECONDS, wait.label, cause
        )

    def _entries(self, ranks: Sequence[int]) -> list[str]:
        assert self._connection.store is not None
        return [entry.decode() for entry in self._connection.store.multi_get(list(map(_key, ranks)))]


def _key(rank: int) -> str:
    return f"waiting/{rank}"


def _watch(monitor_reference: weakref.ref[WaitMonitor], stopped: threading.Event) -> None:
    with contextlib.suppress(RuntimeError):  # the store is lost, which the wait itself will report
        while not stopped.wait(_PERIOD):
            monitor = monitor_reference()
            if monitor is None or not monitor.look():
                return
            del monitor  # while this thread sleeps, the monitor must be free to go with its process group
