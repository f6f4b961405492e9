"""A thread that gives up on a transfer which does not end, while the rank itself may be blocked on the device."""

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
from ignite_zero._comm.threads import PollingThread, in_background

_LONGEST_PERIOD = 0.5  # seconds between two looks at the transfers


@dataclass(slots=True)
class Watched:
    """A transfer that the watchdog knows of.

    Attributes:
        ended: returns whether the transfer has ended, and raises ``RuntimeError`` if it has failed. It must not block,
            and must not keep a tensor alive.
        start: by ``time.monotonic``.
        asks_device: whether ``ended`` calls the device's runtime.
    """

    ended: Callable[[], bool]
    label: str
    timeout: float
    start: float
    asks_device: bool = False


class Watchdog:
    """Watches the oldest unfinished transfer with ``peers``. It launches nothing, and ends with the connection.

    A rank that still starts transfers is not blocked, so ``watch`` drops the ended ones and the thread stays idle. The
    thread calls the device only once something is wrong, because such a call would break the capture of a CUDA graph.
    """

    def __init__(self, connection: Connection, peers: list[int], timeout: float) -> None:
        self._connection = weakref.ref(connection)
        self._peers = peers
        self._transfers: deque[Watched] = deque()  # the oldest first
        self._lock = threading.Lock()  # for ``_transfers``
        self._reported_slow: Wait | None = None  # what this watchdog last set ``connection.slow_transfer`` to
        self._store_query: futures.Future[bool] | None = None
        self._period = _LONGEST_PERIOD
        self.keep_up_with(timeout)
        PollingThread("watchdog", self._run).start()

    def keep_up_with(self, timeout: float) -> None:
        """Look often enough to answer, in time, a rank that asks who is present under this timeout."""
        self._period = min(self._period, timeout / 40)

    def watch(self, ended: Callable[[], bool], label: str, timeout: float) -> Watched:
        """Add a transfer that has just started, and return its record."""
        now = time.monotonic()
        transfer = Watched(ended, label, timeout, now)
        transfers = self._transfers
        with self._lock:
            transfers.append(transfer)
            try:
                while now - transfers[0].start > self._period and transfers[0].ended():
                    transfers.popleft()
            except RuntimeError:  # the oldest transfer has failed, which the thread will report
                pass
        return transfer

    def lost(self, label: str, cause: object) -> PeerLost:
        """Return the error for a transfer that has failed."""
        return PeerLost(
            self._peers,
            otherwise=f"No rank is missing, but {label} failed: {cause}. Look for a collective of your own that only "
            "some ranks have reached, for different layers under lockstep=True, or for a fault of a device or the "
            "network (NCCL_DEBUG=WARN shows those). If the ranks are only slow, raise timeout.",
        )

    def _run(self, stopped: threading.Event) -> None:
        while not stopped.wait(self._period) and self._look():
            pass
        with self._lock:
            self._transfers.clear()

    def _look(self) -> bool:
        """Check the transfers from the oldest on, and give up if one has failed. Return whether to look again."""
        connection = self._connection()
        if connection is None or connection.failure:
            return False
        if connection.slow_transfer is self._reported_slow:
            connection.slow_transfer = None
        while True:
            with self._lock:
                if not self._transfers:
                    return True
                oldest = self._transfers[0]
                newest = self._transfers[-1]
            now = time.monotonic()
            age = now - oldest.start
            in_time = age < seconds_to_wait(oldest.timeout)
            rank_is_active = now - newest.start < self._period
            if in_time and rank_is_active:
                return True
            if in_time and oldest.asks_device and not self._others_gave_up(connection):
                return True

            try:
                has_ended = oldest.ended()
            except RuntimeError as error:
                self._give_up(connection, oldest, str(error))
                return False
            if has_ended:
                self._drop(oldest)
            elif in_time and not self._others_gave_up(connection):
                self._reported_slow = Wait(oldest.label, oldest.start)
                connection.slow_transfer = self._reported_slow
                return True
            else:
                cause = f"it had not ended after {age:.1f} s, with timeout={oldest.timeout:g} s"
                self._give_up(connection, oldest, cause)
                return False

    def _drop(self, oldest: Watched) -> None:
        with self._lock:
            if self._transfers and self._transfers[0] is oldest:  # ``watch`` may have dropped it meanwhile
                self._transfers.popleft()

    def _give_up(self, connection: Connection, transfer: Watched, cause: str) -> None:
        message = connection.give_up(self.lost(transfer.label, cause), transfer.label, transfer.timeout)
        # The log comes before the abort, which lets the rank go on with whatever the transfer left behind.
        logging.getLogger("ignite_zero").error("Rank %d: %s", connection.ranks[connection.rank], message)
        connection.abort()

    def _others_gave_up(self, connection: Connection) -> bool:
        """Return whether another rank has given up, and so is asking who is still present.

        The store may block for minutes, so another thread asks it. Until it has answered, the result is ``False``.
        """
        if connection.store is None:
            return False
        if self._store_query is None:
            self._store_query = in_background(connection.has_failed)
        query = self._store_query
        if not futures.wait([query], self._period).done or query.exception():
            return False
        self._store_query = None
        return query.result()
