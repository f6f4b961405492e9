"""An engine's position in its run, which its own ``state_dict`` gives only roughly."""

import dataclasses

from ignite.engine import Engine

from ignite_zero._resume import traversal_record
from ignite_zero._resume.data_identity import DataSize
from ignite_zero._resume.data_objects import Order
from ignite_zero._resume.traversal_record import TraversalRecord
from ignite_zero._tree import StateDict

TRAVERSAL_KEY = "pass"  # what a checkpoint calls the field ``traversal``
# These fields are stored inside ``results``. Releases that do not know them would refuse them at the top.
_ABOUT_THE_DATA = ("sizes", "digests", "resized", "same_ranks")
_RESULTS_OF_ONE_RANK = ("rows", "sums")


@dataclasses.dataclass
class Position:
    """Where an engine is. A checkpoint holds it for each rank, under ``places``.

    Attributes:
        done: the iterations of this epoch.
        closed: whether this epoch's ``EPOCH_COMPLETED`` has fired.
        traversal: the record of the present traversal of the data, if there is one.
        order: the generators, epochs and states of the data at this position.
        seed: the seed of a ``DeterministicEngine``.
        results: see ``results.capture``.
        sizes: the size of the data that ``run`` was given, and of the data at the save, which ``set_data`` may change.
        digests: the digests of the samples of the same two.
        resized: whether earlier epochs had another length, so that the iteration does not tell the epoch.
        same_ranks: whether the position was reached on as many ranks as there are now.
    """

    iteration: int
    epoch: int
    done: int
    closed: bool
    traversal: TraversalRecord | None = None
    order: Order | None = None
    seed: int | None = None
    results: StateDict = dataclasses.field(default_factory=dict)
    sizes: list[DataSize] | None = None
    digests: list[int] = dataclasses.field(default_factory=list)
    resized: bool = False
    same_ranks: bool = True

    @classmethod
    def from_counters(cls, engine: Engine) -> "Position":
        """Return what the engine's counters alone say, for a checkpoint that says no more."""
        state = engine.state
        whole_epochs = state.iteration // state.epoch_length if state.epoch_length else 0
        done = state.iteration - whole_epochs * (state.epoch_length or 0)
        if not done:
            return cls(state.iteration, whole_epochs, done=0, closed=True)
        record = traversal_record.new_record(None) | TraversalRecord(count=done, dropped=False, used_up=False)
        return cls(state.iteration, whole_epochs + 1, done, closed=False, traversal=record)

    @classmethod
    def from_dict(cls, saved: StateDict) -> "Position":
        fields = dict(saved)
        fields["traversal"] = fields.pop(TRAVERSAL_KEY, None)
        fields["results"] = dict(fields.get("results") or {})
        about_the_data = fields["results"].pop("data", {})
        return cls(**fields, **about_the_data)

    def to_dict(self) -> StateDict:
        fields = dict(vars(self))
        fields[TRAVERSAL_KEY] = fields.pop("traversal")
        about_the_data = {name: fields.pop(name) for name in _ABOUT_THE_DATA}
        fields["results"] = {**self.results, "data": about_the_data}
        return fields

    def for_another_size(self) -> "Position":
        """Return only the counts and the samplers' epochs, since nothing else applies on another number of ranks."""
        return dataclasses.replace(
            self,
            traversal=traversal_record.for_another_size(self.traversal) if self.traversal else None,
            order=traversal_record.only_epochs(self.order),
            seed=None,
            results={key: value for key, value in self.results.items() if key not in _RESULTS_OF_ONE_RANK},
            same_ranks=False,
        )

    def at_epoch_end(self, engine: Engine) -> bool:
        """Return whether the epoch has no iterations left. Its ``EPOCH_COMPLETED`` may still be to come."""
        return self.closed or self.done == engine.state.epoch_length
