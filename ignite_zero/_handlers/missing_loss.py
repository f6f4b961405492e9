"""How ranks learn that some of them have no loss for a batch, without an exchange in the batches where all have one."""

from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.request import Phase, Request

_LABEL = "a batch without a loss"


class MissingLosses:
    """Counts the ranks that have no loss. It is a ``Service`` of the ranks' coordinator, and is made on every rank.

    A rank without a loss asks for the service. The others hear of that at the meetings which their backward has anyway.
    """

    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._number = next(group.coordinator.numbers)
        self._announced = False  # whether some rank has asked since the last count
        group.coordinator.services[self._number] = self

    def count(self, has_loss: bool) -> int:
        """Return the number of ranks without a loss. Call it on every rank, after the backward or in its place."""
        if not has_loss:
            self._group.ask(Request(Phase.READ, service=self._number), _LABEL)
        if not self._announced:
            return 0
        everyone = self._group.share(_LABEL, has_loss)
        self._announced = False
        return everyone.count(False)

    # The methods of a ``Service``

    def state_digest(self, request: Request) -> int:
        return 0

    def conflict(self, request: Request) -> str:
        raise AssertionError("This service has no state in which ranks could differ.")

    def serve(self, decision: Request, mine: bool) -> None:
        self._announced = True
