"""Waiting for the peers of a ``send``, a ``recv`` or a collective that only some of the ranks take part in.

A meeting would hold such a call up until every rank has come, also one that waits for the call to end. So the peers
count their arrivals in the store, and a rank that waits for a peer goes to a meeting only when that peer is there.
"""

import time
from collections.abc import Sequence

from ignite_zero._comm.coordinator import Coordinator

_UNCOUNTED = 1 << 40  # added to a rank's count, it keeps the peers from ever waiting for that rank
_FIRST_PAUSE = 0.0002  # seconds
_LONGEST_PAUSE = 0.02


class Arrivals:
    """Counts calls on each *channel*: a series of calls that match in order, such as one group's collectives."""

    def __init__(self, coordinator: Coordinator) -> None:
        assert coordinator.connection.store is not None
        self._coordinator = coordinator
        self._store = coordinator.connection.store
        self._counts: dict[str, int] = {}

    def arrive(self, channel: str, counted: bool) -> None:
        """Tell the peers that this rank has come to its next call.

        After a call that is not ``counted``, no peer waits for this rank on the channel again.
        """
        if self._counts.get(channel, 0) < _UNCOUNTED:
            key = self._key(channel, self._coordinator.connection.rank)
            self._counts[channel] = self._store.add(key, 1 if counted else _UNCOUNTED)

    def wait(
        self, channel: str, peers: Sequence[int], label: str, timeout: float, coordinators: Sequence[Coordinator]
    ) -> None:
        """Serve until the ``peers`` have come as far as this rank, at the meetings of any of the ``coordinators``."""
        if self._counts[channel] >= _UNCOUNTED:
            return
        while True:
            calling = self._wait_for_a_call(channel, peers, label, timeout, coordinators)
            if calling is None or not calling.stand_by(label, timeout):
                return

    def _wait_for_a_call(
        self, channel: str, peers: Sequence[int], label: str, timeout: float, coordinators: Sequence[Coordinator]
    ) -> Coordinator | None:
        """Return the coordinator at whose meeting a peer waits for this rank, or ``None`` once all have arrived.

        If a peer does neither in time, the user's call goes ahead and reports that.
        """
        connection = self._coordinator.connection
        count = self._counts[channel]
        late = list(peers)
        pause = _FIRST_PAUSE
        with connection.waiting_for(label, timeout) as seconds:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and not connection.has_failed():
                # Adding 0 reads a peer's count. Unlike ``get``, it does not block on a key that is not there yet.
                late = [peer for peer in late if self._store.add(self._key(channel, peer), 0) < count]
                if not late:
                    break
                # Only a late peer is answered. Another may be at a meeting that the late ones cannot come to yet.
                late_in_world = {connection.ranks[peer] for peer in late}
                for coordinator in coordinators:
                    callers = coordinator.connection.indices_of(late_in_world)
                    if callers and coordinator.monitor.is_called_by(callers):
                        return coordinator
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        return None

    @staticmethod
    def _key(channel: str, rank: int) -> str:
        return f"arrivals/{channel}/{rank}"
