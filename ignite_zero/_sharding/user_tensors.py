"""The tensors that a user holds and takes for a model's weights.

In plain PyTorch such a tensor shares its memory with the weight, so a change of either shows in both. A sharded weight
has no memory to share. Each kind of tensor therefore follows the weight in another way, or raises if it cannot.

==========================================  ==================================================================
The tensor                                  What becomes of it
==========================================  ==================================================================
An entry of ``state_dict()``                It is a copy, whose edits are written back (``snapshots.py``).
A NumPy array from before sharding          Its edits are written back, and it gets the weight's changes.
A view of gathered weights that was kept    It becomes a proxy before the model next runs or changes.
What a frozen weight was built from         It stays an ordinary tensor, and an edit of it raises.
Another weight, as in ``b.data = a.data``   The next forward or step raises, unless the two were only swapped.
==========================================  ==================================================================
"""

from collections.abc import Callable, Iterable

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.gatherer import Gatherer
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.snapshots import Snapshots


class UserTensors:
    """One model's record of the tensors that the user takes for its weights. The table above lists their kinds.

    Attributes:
        snapshots: the copies that ``state_dict()`` has handed out.
        replace_kept_views: searches for the views of chunks that are still gathered, and makes them proxies. Proxies
            belong to a higher layer, which sets this function.
    """

    def __init__(self, gatherer: Gatherer) -> None:
        self.snapshots = Snapshots()
        self.replace_kept_views: Callable[[Gatherer], None] = lambda gatherer: None
        self._gatherer = gatherer
        self._deferred: list[Callable[[], None]] = []
        self._ties: list[tuple[Member, Member]] = []  # the first of a pair was assigned the second's ``.data``
        self._sources: dict[Member, list[tuple[Tensor, int]]] = {}  # see ``watch_sources``

    # Recording

    def defer(self, action: Callable[[], None]) -> None:
        """Call ``action`` before the model next runs or changes, for example to make a proxy of a kept view."""
        self._deferred.append(action)

    def add_tie(self, member: Member, other: Member) -> None:
        """Record that ``member`` was assigned the ``.data`` of ``other``."""
        self._ties.append((member, other))

    def forget_ties(self, member: Member) -> None:
        self._ties = [pair for pair in self._ties if member not in pair]

    def watch_sources(self, member: Member, sources: Iterable[Tensor]) -> None:
        """Have ``check`` raise if one of the tensors that a frozen weight was built from is changed in place."""
        self._sources[member] = [(_torch.version_watch(source), _torch.version(source)) for source in sources]

    def forget_sources(self, member: Member) -> None:
        self._sources.pop(member, None)

    def forget_copies_and_views(self) -> None:
        """Stop following snapshots and kept views, because the model is about to be an ordinary one again."""
        self._deferred.clear()
        self.snapshots = Snapshots()

    # Applying the rules

    def before_change(self) -> None:
        """Make proxies of kept views, which would have the old values after the coming update or edit."""
        self._run_deferred()
        self.replace_kept_views(self._gatherer)

    def before_forward(self) -> None:
        self._run_deferred()
        self.check()
        if self.snapshots.arrays:
            self.snapshots.refresh_arrays()

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop()()

    def write_back(self, member: Member, runs: bool = False, loads: bool = False) -> None:
        """Carry the edits of a weight's snapshots into the weight, before it is used. See ``Snapshots.write_back``."""
        if member in self.snapshots.by_member:
            self.snapshots.write_back(member, self.before_change, runs, loads)

    def write_back_chunk(self, chunk: Chunk) -> None:
        if self.snapshots.by_member:
            for member in chunk.members:
                self.write_back(member)

    def write_all_back(self) -> None:
        for member in list(self.snapshots.by_member):
            self.write_back(member)

    def check(self, runs: bool = True) -> None:
        """Write back the edits of snapshots, and raise for ties and edits that would be lost.

        Args:
            runs: whether the model is about to run or step.
        """
        if self._ties:
            first, second = self._ties.pop()
            raise RuntimeError(
                f"{first.name!r} was assigned the data of {second.name!r}, but sharded weights cannot share memory. "
                "To tie them, assign the Parameter itself: b.weight = a.weight. To copy the values, use "
                "b.data.copy_(a.data)."
            )
        for member, watches in self._sources.items():
            if any(_torch.version(watch) != version for watch, version in watches):
                del self._sources[member]
                raise RuntimeError(
                    f"The tensor that the frozen {member.name!r} was built from has been changed in place. The shards "
                    "are a copy, so the model has not changed. Edit the parameter itself, or build it from a clone()."
                )
        for member in list(self.snapshots.by_member):
            self.write_back(member, runs=runs)
