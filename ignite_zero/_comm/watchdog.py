"""A thread that gives up on a transfer which does not end, while the rank itself may be blocked on the device."""

import atexit
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass

from ignite_zero._comm.connection import Connection, Wait, seconds_to_wait
from ignite_zero._comm.link import PeerLost
from ignite_zero._comm.missing import in_background

_exiting = threading.Event()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@dataclass(slots=True)
class Watched:
    """A transfer. ``ended`` must not block or hold a tensor, and raises ``RuntimeError`` if the transfer has failed."""

    ended: Callable[[], bool]
    label: str
    timeout: float
    start: float
    asks_device: bool = False  # whether ``ended`` calls the device's runtime


class Watchdog:
    """Watches the oldest unfinished transfer with ``peers``. It launches nothing, and ends with the connection.

    A rank that still starts transfers is not blocked, and drops those that have ended itself. The thread calls the
    device only once something is wrong, because such a call would break the capture of a graph.
    """

    def __init__(self, connection: Connection, peers: list[int], timeout: float) -> None:
        self._connection, self._peers = weakref.ref(connection), peers
        self._transfers: deque[Watched] = deque()
        self._slow: Wait | None = None
        self._question: futures.Future[bool] | None = None
        self._period, self._lock = 0.5, threading.Lock()
        self.keep_up_with(timeout)
        thread = threading.Thread(target=self._run, name="ignite_zero watchdog", daemon=True)
        thread.start()
        _threads.add(thread)

    def keep_up_with(self, timeout: float) -> None:
        """Look often enough to answer, in time, a rank that asks who is present under this timeout."""
        self._period = min(self._period, timeout / 40)

    def watch(self, ended: Callable[[], bool], label: str, timeout: float) -> Watched:
        now, transfers = time.monotonic(), self._transfers
        with self._lock:
            transfers.append(transfer := Watched(ended, label, timeout, now))
            try:
                while now - transfers[0].start > self._period and transfers[0].ended():
                    transfers.popleft()
            except RuntimeError:  # the thread will report it
                pass
        return transfer

    def lost(self, label: str, cause: object) -> PeerLost:
        """The error for a transfer that has failed."""
        return PeerLost(
            self._peers,
            otherwise=f"No rank is missing, but {label} failed: {cause}. Look for a collective of your own that only "
            "some ranks have reached, for different layers under lockstep=True, or for a fault of a device or the "
            "network (NCCL_DEBUG=WARN shows those). If the ranks are only slow, raise timeout.",
        )

    def _run(self) -> None:
        while not _exiting.wait(self._period) and self._look():
            pass
        with self._lock:
            self._transfers.clear()

    def _look(self) -> bool:
        """Return whether to go on."""
        connection = self._connection()
        if connection is None or connection.failure:
            return False
        if connection.slow_transfer is self._slow:
            connection.slow_transfer = None
        while True:
            with self._lock:
                if not self._transfers:
                    break
                oldest, newest, now = self._transfers[0], self._transfers[-1], time.monotonic()
            age = now - oldest.start
            in_time = age < seconds_to_wait(oldest.timeout)
            if in_time and now - newest.start < self._period:
                break
            if in_time and oldest.asks_device and not self._others_gave_up(connection):
                break
            try:
                if oldest.ended():
                    with self._lock:
                        if self._transfers and self._transfers[0] is oldest:
                            self._transfers.popleft()
                    continue
            except RuntimeError as error:
                cause = str(error)
            else:
                if in_time and not self._others_gave_up(connection):
                    self._slow = connection.slow_transfer = Wait(oldest.label, oldest.start)
                    break
                cause = f"it had not ended after {age:.1f} s, with timeout={oldest.timeout:g} s"
            # The log comes before the abort, which lets the rank go on with whatever the transfer left behind.
            message = connection.give_up(self.lost(oldest.label, cause), oldest.label, oldest.timeout)
            logging.getLogger("ignite_zero").error("Rank %d: %s", connection.ranks[connection.rank], message)
            connection.abort()
            return False
        return True

    def _others_gave_up(self, connection: Connection) -> bool:
        """If so, they are asking who is present. Another thread asks the store, which may block for minutes."""
        if connection.store is None:
            return False
        question = self._question = self._question or in_background(connection.has_failed)
        if not futures.wait([question], self._period).done or question.exception():
            return False
        self._question = None
        return question.result()


@atexit.register
def _stop() -> None:
    """A daemon thread that is inside torch when the interpreter ends can crash the process."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(0.1)
