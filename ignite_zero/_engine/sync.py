"""Keeps one engine on the same event on every rank.

Note [Stops are agreed]: a rank never acts alone on ``terminate``, ``terminate_epoch`` or ``interrupt``. The stop goes
into the next vote, and all ranks act on the result. There is a vote after each iteration, and after the events before
an iteration only while some rank has a handler on them, so that a plain loop costs one vote per iteration.

Note [Draining]: a rank at the end of its epoch votes ``DONE`` again and again, until nobody votes ``ACTIVE``. Meanwhile
it serves the others, and each of their votes restarts its timeout. So all votes inside an epoch share one label.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from ignite.engine import Engine, Events, State
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ignite_zero import _ignite
from ignite_zero._engine.flags import EPOCH_STOPS, STOPS, Flag, set_stops, take_stops
from ignite_zero._engine.metrics import aligned_metrics
from ignite_zero._model.buffers import follow_rank_0
from ignite_zero._sharding.model import ShardedModel, group_of
from ignite_zero._tensors.handles import sharded_models_of

_DIFFERENT_GROUPS = (
    "The models joined on this engine are sharded over different process groups. Give them the same "
    "process_group, or run them in separate engines."
)
_IN_EPOCH = "the end of an iteration"


_OPTIONAL_VOTES: dict[_ignite.Event, Flag] = {
    Events.GET_BATCH_STARTED: Flag.AT_BATCH_STARTED,
    Events.GET_BATCH_COMPLETED: Flag.AT_BATCH_COMPLETED,
    Events.ITERATION_STARTED: Flag.AT_ITERATION_STARTED,
}


class _DataInfo(NamedTuple):
    """What a rank tells the others about its data."""

    size: int | None
    epoch_length: int | None
    explicit: bool
    counts_iterations: bool


class EngineSync:
    """Votes with the other ranks around each of an engine's events.

    Attributes:
        iterations: the iterations begun in this epoch.
        uneven: a trainer's epochs are shorter than some rank's data.
        before_vote: work to do once, when the other ranks are sure to come and serve it.
    """

    def __init__(self, trains: bool) -> None:
        self.models: dict[int, nn.Module] = {}
        self.trains = trains
        self.iterations = 0
        self.uneven = False
        self.before_vote: list[Callable[[], None]] = []
        self._explicit = False  # run() was given an epoch_length other than the data's length.
        self._measured = False  # The last run took its epoch_length from the data.
        self._warned = False
        self._agreed = Flag.NONE  # the stops on which all ranks act
        self._held = Flag.NONE  # this rank's own stops, which wait for the next vote
        self._extra_votes = Flag.NONE  # the events of an iteration after which some rank wants a vote
        self._steps = 0  # those of any optimizer, while the engine is taken for an evaluator
        self._work_before = 0  # ``_training_work`` as this iteration began
        self._limits: tuple[int | None, int | None] = (None, None)
        self._data: list[_DataInfo] = []
        self._sharded_models: list[ShardedModel] = []
        self._as_evaluator = contextlib.ExitStack()
        self._output: Any = None

    def note_arguments(self, data: _ignite.Data | None, epoch_length: int | None) -> int | None:
        """Returns the ``epoch_length`` to run with."""
        size = _ignite.length_of(data)
        self._explicit = epoch_length is not None and epoch_length != size and size != 0
        if self._explicit or not (size == 0 or self.uneven):
            return epoch_length
        return None  # len(data) is what Ignite takes anyway, and it would refuse it beside a length that was cut.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds ``run``. Until an engine shows that it trains, it is taken for an evaluator."""

        def count(*_: object) -> None:
            self._steps += 1

        with self._as_evaluator:
            if not self.trains:
                self._as_evaluator.enter_context(register_optimizer_step_post_hook(count))
                for sharded in self._find_sharded_models():
                    self._as_evaluator.enter_context(sharded.schedule.uneven_calls())
                for model in self.models.values():  # what is evaluated must be what a checkpoint would hold
                    for sharded in sharded_models_of(model)[:1]:
                        follow_rank_0(model, sharded.context, have_met=False)
            yield

    def _find_sharded_models(self) -> list[ShardedModel]:
        return list(dict.fromkeys(sharded for model in self.models.values() for sharded in sharded_models_of(model)))

    def before(self, engine: Engine, event: _ignite.Event) -> bool:
        """Runs before an event's handlers, and says whether they run."""
        if event is Events.ITERATION_STARTED:
            self.iterations += 1
            self._work_before = self._training_work()
        elif event is Events.GET_BATCH_COMPLETED and self._extra_votes & Flag.AT_FETCH:
            self._check_fetch(engine)
        elif event is Events.EPOCH_COMPLETED:
            return self._finish_epoch(engine)
        elif event is Events.EPOCH_STARTED:
            self._agreed = Flag.NONE
            self._held &= ~EPOCH_STOPS
        elif event is Events.INTERRUPT:
            self._agreed &= ~Flag.INTERRUPT
        elif event is Events.STARTED:
            self._start_run(engine)
        return True

    def around(self, engine: Engine, event: _ignite.Event) -> contextlib.AbstractContextManager[None]:
        """Surrounds an event's handlers."""
        if event is not Events.EPOCH_COMPLETED or self.trains or self._group.size == 1:
            return contextlib.nullcontext()
        return aligned_metrics(engine, lambda mine: self._group.share("the metrics", mine))

    def after(self, engine: Engine, event: _ignite.Event) -> None:
        """Runs after an event's handlers, just before the engine looks at its stop flags."""
        if event is Events.ITERATION_COMPLETED:
            self._finish_iteration(engine)
        elif event in _OPTIONAL_VOTES and self._extra_votes & _OPTIONAL_VOTES[event]:
            self._agree(engine, _IN_EPOCH, Flag.ACTIVE)
        elif event in _OPTIONAL_VOTES or event in (Events.DATALOADER_STOP_ITERATION, Events.TERMINATE_SINGLE_EPOCH):
            self._hold(engine)
        elif event is Events.EPOCH_STARTED:
            self._start_epoch(engine)
        elif event is Events.EPOCH_COMPLETED:
            self._leave_epoch(engine)
        elif event is Events.STARTED:
            self._agree(engine, "the start of a run")
        elif event in (Events.TERMINATE, Events.COMPLETED) and (self._group.size == 1 or dist.is_initialized()):
            self._agree(engine, "the end of a run")

    def _start_run(self, engine: Engine) -> None:
        self._sharded_models = self._find_sharded_models()
        self._group = group_of(self._sharded_models, _DIFFERENT_GROUPS)
        self._agreed = self._held = self._extra_votes = Flag.NONE
        self._warned = False
        self._limits = (None, None)
        self.before_vote.clear()
        state = engine.state
        size = _ignite.length_of(state.dataloader)
        if state.iteration == 0:
            self.uneven = False
            # Ignite would carry the last run's length over to data that has none.
            if not self._explicit and state.dataloader is not None and (size == 0 or size is None and self._measured):
                state.epoch_length = None
            self._measured = not self._explicit and state.epoch_length in (None, size)
        self._compare_data(state, "the start of a run")
        empty = [rank for rank, data in zip(self._group.ranks, self._data) if data.size == 0]
        if len(empty) == len(self._data):
            raise ValueError("Input data has zero size on every rank. Please provide non-empty data.")
        if empty and any(data.counts_iterations for data in self._data):
            raise ValueError(
                f"max_iters cannot be reached on ranks {empty}, whose data is empty. Give every rank a batch, "
                "or run with max_epochs."
            )

    def _start_epoch(self, engine: Engine) -> None:
        state = engine.state
        self._compare_data(state, "the start of an epoch")  # A handler may have changed the data.
        self._limits = (state.epoch_length, state.max_iters)
        resumes = _ignite.data_iterator.get(engine) is None and state.epoch_length is not None
        self.iterations = state.iteration % (state.epoch_length or 1) if resumes else 0
        if (done := _ignite.first_iteration.get(engine)) is not None:
            self.iterations = done
        self._agree(engine, "the start of an epoch")

    def _compare_data(self, state: State, label: str) -> None:
        size = _ignite.length_of(state.dataloader)
        mine = _DataInfo(size, state.epoch_length, self._explicit, state.max_iters is not None)
        self._run_deferred()
        self._data = self._group.share(label, mine)
        if self.trains:
            self._cut_to_shortest(state)

    def _cut_to_shortest(self, state: State) -> None:
        lengths = [data.epoch_length for data in self._data if data.epoch_length is not None]
        if len(lengths) < len(self._data):
            # Some rank learns its length only by running out, so all of them do.
            state.epoch_length = None
            return
        state.epoch_length = min(lengths)
        sizes = [data.size or 0 for data in self._data if not data.explicit]
        cut_earlier = len(sizes) == len(self._data) and state.epoch_length == min(sizes) < max(sizes)
        if max(lengths) > min(lengths) or cut_earlier:
            self._note_uneven(state.epoch_length)

    def _note_uneven(self, length: int) -> None:
        self.uneven = True
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The ranks have different numbers of training batches. An epoch ends on all of them after {length}, "
                "when the first runs out, and the other ranks' remaining batches are left out. To train on "
                "everything, give each rank the same number, as DistributedSampler does.",
                stacklevel=2,
            )

    def _check_fetch(self, engine: Engine) -> None:
        """This rank has a batch. End the epoch all the same if another has none."""
        result = self._agree(engine, _IN_EPOCH, Flag.ACTIVE)
        if result & STOPS:
            self._extra_votes |= Flag.AT_BATCH_COMPLETED
        elif result & Flag.DONE and self.trains:
            self._note_uneven(self.iterations)
            # The engine takes this for the end of data of unknown length. _finish_epoch puts both limits back.
            engine.state.epoch_length = engine.state.max_iters = None
            engine.state.batch = None
            engine.state.output = self._output
            raise StopIteration
        self._output = None

    def _finish_iteration(self, engine: Engine) -> None:
        state = engine.state
        flags = Flag.ACTIVE
        if self._training_work() != self._work_before:
            flags |= Flag.TRAINS
        if state.iteration == state.max_iters and self.iterations != state.epoch_length:
            flags |= Flag.TERMINATE
        self._note_role(state, self._agree(engine, _IN_EPOCH, flags))
        self._output = state.output if self._extra_votes & Flag.AT_FETCH else None

    def _note_role(self, state: State, result: Flag) -> None:
        if result & Flag.TRAINS and not self.trains:
            self.trains = True
            self._as_evaluator.close()
            self._cut_to_shortest(state)
            self._limits = (state.epoch_length, state.max_iters)
            self._extra_votes |= Flag.AT_FETCH

    def _finish_epoch(self, engine: Engine) -> bool:
        """Wait for the other ranks, and return whether they fire ``EPOCH_COMPLETED``. See Note [Draining]."""
        state = engine.state
        self._output = None
        self._hold(engine)
        while (result := self._vote(_IN_EPOCH, Flag.DONE)) & Flag.ACTIVE:
            self._note_role(state, result)
            if result & (Flag.TERMINATE | Flag.SKIP_EPOCH_COMPLETED):
                self._restore_limits(state)
                self._apply(engine, result & ~Flag.INTERRUPT)
                return False
            if self.trains and not result & STOPS:
                self._note_uneven(self.iterations)
        self._restore_limits(state)
        used_up = self._explicit or _ignite.length_of(state.dataloader) == self.iterations
        if self.uneven and not used_up and not self._agreed & Flag.END_EPOCH:
            # The next epoch starts this rank's data afresh, like the others'.
            _ignite.data_iterator.set(engine, iter(()))
        return True

    def _restore_limits(self, state: State) -> None:
        length, max_iters = self._limits
        if self.trains and state.max_iters is None and max_iters is not None:
            state.max_iters = max_iters
            if length is None and self.iterations:
                state.max_epochs = math.ceil(max_iters / self.iterations)
        if self.trains and length is not None and state.epoch_length in (None, self.iterations):
            state.epoch_length = length
        if state.epoch_length == 0:
            state.epoch_length = None

    def _leave_epoch(self, engine: Engine) -> None:
        stuck = self.trains and self.iterations == 0 and engine.state.max_iters is not None
        done = _ignite.is_done(engine)
        flags = (Flag.FINISHED if done else Flag.UNFINISHED) | (Flag.TERMINATE if stuck else Flag.NONE)
        result = self._agree(engine, "the end of an epoch", flags)
        if result & Flag.FINISHED and result & Flag.UNFINISHED:
            self._apply(engine, result | Flag.TERMINATE)

    def _training_work(self) -> int:
        """Return a count that rises with each gradient and each step, while the engine counts as an evaluator."""
        arrivals = (sharded.schedule.reducer.arrivals for sharded in self._sharded_models)
        return 0 if self.trains else self._steps + sum(arrivals)

    def _agree(self, engine: Engine, label: str, flags: Flag = Flag.NONE) -> Flag:
        """Vote, and apply the stops that any rank asks for. See Note [Stops are agreed]."""
        self._run_deferred()
        stops = self._held | take_stops(engine)
        self._held = Flag.NONE
        result = self._vote(label, flags | stops | self._wanted_votes(engine))
        self._held = take_stops(engine)  # A signal handler may have run during the vote.
        self._extra_votes = result
        self._apply(engine, result)
        return result

    def _hold(self, engine: Engine) -> None:
        """Keep this rank's own stops from the engine until the next vote."""
        if self._group.size > 1:
            self._held |= take_stops(engine) & ~self._agreed
            self._apply(engine, self._agreed)

    def _apply(self, engine: Engine, flags: Flag) -> None:
        self._agreed = flags & STOPS
        set_stops(engine, flags)

    def _wanted_votes(self, engine: Engine) -> Flag:
        if self._group.size == 1:
            return Flag.NONE
        handlers = _ignite.handlers.get(engine)
        data = engine.state.dataloader
        wanted = Flag.NONE
        for event, flag in _OPTIONAL_VOTES.items():
            # Schedulers are the usual handlers here, and they neither stop a run nor read a weight.
            if any(not isinstance(handler, BaseParamScheduler) for handler, _, _ in handlers.get(event, ())):
                wanted |= flag
        # Ignite restarts data that ends early, so only these kinds can really run out inside an epoch.
        size = self._data[self._group.rank].size
        may_run_out = not size or engine.state.epoch_length is None or isinstance(data, Iterator)
        if self.trains and may_run_out and data is not None or handlers.get(Events.DATALOADER_STOP_ITERATION):
            wanted |= Flag.AT_FETCH
        return wanted

    def _vote(self, label: str, flags: Flag) -> Flag:
        self._run_deferred()
        return Flag(self._group.vote(label, int(flags)))

    def _run_deferred(self) -> None:
        while self.before_vote:
            self.before_vote.pop(0)()
