"""An engine's position in its run, which its own ``state_dict`` gives only roughly."""

import dataclasses

from ignite.engine import Engine

from ignite_zero._resume import data_pass as passes
from ignite_zero._resume.data_identity import DataSize
from ignite_zero._resume.data_objects import Order
from ignite_zero._tree import StateDict

# These fields are stored inside ``results``. Releases that do not know them would refuse them at the top.
_ABOUT_THE_DATA = ("sizes", "digests", "resized", "same_ranks")


@dataclasses.dataclass
class Position:
    """Where an engine is. A checkpoint holds it under ``places``.

    Attributes:
        done: the iterations of this epoch.
        closed: whether this epoch's ``EPOCH_COMPLETED`` has fired.
        seed: that of a ``DeterministicEngine``.
        results: see ``repeated_events.results_of``.
        sizes: those of the data that ``run`` was given, and of the data at the save.
        digests: for the samples of the same two.
        resized: whether earlier epochs had another length, so that the iteration does not tell the epoch.
        same_ranks: whether the position was reached on as many ranks as there are now.
    """

    iteration: int
    epoch: int
    done: int
    closed: bool
    data_pass: passes.DataPass | None = None
    order: Order | None = None
    seed: int | None = None
    results: StateDict | None = None
    sizes: list[DataSize] | None = None
    digests: list[int] = dataclasses.field(default_factory=list)
    resized: bool = False
    same_ranks: bool = True

    @classmethod
    def from_counters(cls, engine: Engine) -> "Position":
        """Return what the engine's counters alone say, for a checkpoint that says no more."""
        state = engine.state
        epochs, done = divmod(state.iteration, state.epoch_length) if state.epoch_length else (0, state.iteration)
        if not done:
            return cls(state.iteration, epochs, done=0, closed=True)
        record = passes.new_record(None) | {"count": done, "dropped": False, "used_up": False}
        return cls(state.iteration, epochs + 1, done, closed=False, data_pass=record)

    @classmethod
    def from_dict(cls, saved: StateDict) -> "Position":
        fields = dict(saved)
        fields["data_pass"] = fields.pop("pass", None)
        fields["results"] = dict(fields.get("results") or {})
        about_the_data = fields["results"].pop("data", {})
        return cls(**fields, **about_the_data)

    def to_dict(self) -> StateDict:
        fields = dict(vars(self))
        fields["pass"] = fields.pop("data_pass")
        fields["results"] = {**(self.results or {}), "data": {name: fields.pop(name) for name in _ABOUT_THE_DATA}}
        return fields

    def for_another_size(self) -> "Position":
        """Return only the counts and the samplers' epochs, since nothing else applies on another number of ranks."""
        record = self.data_pass and passes.for_another_size(self.data_pass)
        order = passes.epochs_of(self.order)
        results = {key: value for key, value in (self.results or {}).items() if key not in ("rows", "sums")}
        return dataclasses.replace(self, data_pass=record, order=order, seed=None, results=results, same_ranks=False)

    def at_epoch_end(self, engine: Engine) -> bool:
        return self.closed or self.done == engine.state.epoch_length
