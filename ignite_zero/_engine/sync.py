"""Keeping one engine on the same event on every rank. ``votes.py`` says how ranks agree to stop.

Note [Draining]: a rank at the end of its epoch votes ``DONE`` again and again, until nobody votes ``ACTIVE``. Meanwhile
it serves the others, and each of their votes restarts its timeout. So all votes inside an epoch share one label.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from ignite.engine import Engine, Events, State
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ignite_zero import _ignite
from ignite_zero._engine.epoch_lengths import EpochLengths
from ignite_zero._engine.flags import STOPS, Flag
from ignite_zero._engine.metrics import aligned_metrics
from ignite_zero._engine.votes import Votes
from ignite_zero._model.buffers import follow_rank_0
from ignite_zero._sharding.model import ShardedModel, group_of
from ignite_zero._tensors.handles import sharded_models_of

_DIFFERENT_GROUPS = (
    "The models joined on this engine are sharded over different process groups. Give them the same "
    "process_group, or run them in separate engines."
)
_IN_EPOCH = "the end of an iteration"
# The events after which the ranks vote only if some rank has asked for it, each with the flag that asks.
_OPTIONAL_VOTES = {
    Events.GET_BATCH_STARTED: Flag.AT_BATCH_STARTED,
    Events.GET_BATCH_COMPLETED: Flag.AT_BATCH_COMPLETED,
    Events.ITERATION_STARTED: Flag.AT_ITERATION_STARTED,
}


class EngineSync:
    """Votes with the other ranks around each of an engine's events.

    Attributes:
        models: the joined models, by ``id``.
        trains: whether the engine is known to be a trainer. Until then it is taken for an evaluator.
        iterations: the iterations begun in this epoch.
        votes: those of the present or the last run. The attribute exists from the first ``STARTED`` on.
    """

    votes: Votes

    def __init__(self, trains: bool) -> None:
        self.models: dict[int, nn.Module] = {}
        self.trains = trains
        self.iterations = 0
        self.lengths = EpochLengths()
        self._sharded_models: list[ShardedModel] = []
        self._as_evaluator = contextlib.ExitStack()  # what applies only while the engine is taken for an evaluator
        self._optimizer_steps = 0  # of any optimizer, while the engine is taken for an evaluator
        self._work_before_iteration = 0  # the result of _training_work as this iteration began
        self._last_output: Any = None  # kept while the next fetch may end the epoch, since Ignite clears it there

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        """Surround the engine's ``run``."""
        with self._as_evaluator:
            if not self.trains:
                self._act_as_evaluator()
            yield

    def _act_as_evaluator(self) -> None:
        self._as_evaluator.enter_context(register_optimizer_step_post_hook(self._count_step))
        for sharded in self._find_sharded_models():
            self._as_evaluator.enter_context(sharded.schedule.uneven_calls())
        # A checkpoint holds rank 0's buffers, such as running statistics, and must hold the model that was evaluated.
        for model in self.models.values():
            sharded_models = sharded_models_of(model)
            if sharded_models:
                follow_rank_0(model, sharded_models[0].context, have_met=False)

    def _count_step(self, *hook_arguments: object) -> None:
        self._optimizer_steps += 1

    def _find_sharded_models(self) -> list[ShardedModel]:
        found = [sharded for model in self.models.values() for sharded in sharded_models_of(model)]
        return list(dict.fromkeys(found))

    # Around an event's handlers

    def before_handlers(self, engine: Engine, event: Events) -> bool:
        """Do what comes before an event's handlers, and return whether the handlers are to run."""
        if event is Events.ITERATION_STARTED:
            self.iterations += 1
            self._work_before_iteration = self._training_work()
        elif event is Events.GET_BATCH_COMPLETED and self.votes.extra_votes & Flag.AT_FETCH:
            self._check_fetch(engine)
        elif event is Events.EPOCH_COMPLETED:
            return self._finish_epoch(engine)
        elif event is Events.EPOCH_STARTED:
            self.votes.forget_last_epoch()
        elif event is Events.INTERRUPT:
            self.votes.agreed_stops &= ~Flag.INTERRUPT
        elif event is Events.STARTED:
            self._start_run(engine)
        return True

    def around_handlers(self, engine: Engine, event: Events) -> contextlib.AbstractContextManager[None]:
        """Return the context in which an event's handlers run."""
        if event is not Events.EPOCH_COMPLETED or self.trains or self.votes.group.size == 1:
            return contextlib.nullcontext()
        return aligned_metrics(engine, functools.partial(self.votes.group.share, "the metrics"))

    def after_handlers(self, engine: Engine, event: Events) -> None:
        """Do what comes after an event's handlers, just before the engine looks at its stop attributes."""
        if event is Events.ITERATION_COMPLETED:
            self._finish_iteration(engine)
        elif event in _OPTIONAL_VOTES and self.votes.extra_votes & _OPTIONAL_VOTES[event]:
            self._agree(engine, _IN_EPOCH, Flag.ACTIVE)
        elif event in _OPTIONAL_VOTES or event in (Events.DATALOADER_STOP_ITERATION, Events.TERMINATE_SINGLE_EPOCH):
            self.votes.hold_stops(engine)
        elif event is Events.EPOCH_STARTED:
            self._start_epoch(engine)
        elif event is Events.EPOCH_COMPLETED:
            self._leave_epoch(engine)
        elif event is Events.STARTED:
            self._agree(engine, "the start of a run")
        elif event in (Events.TERMINATE, Events.COMPLETED):
            can_vote = self.votes.group.size == 1 or dist.is_initialized()  # A handler may have destroyed the group.
            if can_vote:
                self._agree(engine, "the end of a run")

    # The moments of a run, in their order

    def _start_run(self, engine: Engine) -> None:
        self._sharded_models = self._find_sharded_models()
        self.votes = Votes(group_of(self._sharded_models, _DIFFERENT_GROUPS))
        self.lengths.start_run(engine.state, self.votes, self.trains)

    def _start_epoch(self, engine: Engine) -> None:
        # A handler may have changed the data.
        self.lengths.compare(engine.state, self.votes, self.trains, "the start of an epoch")
        self.lengths.remember_limits(engine.state)
        self.iterations = _iterations_done_at_epoch_start(engine)
        self._agree(engine, "the start of an epoch")

    def _check_fetch(self, engine: Engine) -> None:
        """Vote once this rank has fetched a batch. End a trainer's epoch all the same if another rank has none."""
        result = self._agree(engine, _IN_EPOCH, Flag.ACTIVE)
        if result & STOPS:
            self.votes.extra_votes |= Flag.AT_BATCH_COMPLETED
        elif result & Flag.DONE and self.trains:
            self.lengths.note_uneven(self.iterations)
            # Without limits, Ignite takes StopIteration for the end of the epoch. _finish_epoch puts them back.
            engine.state.epoch_length = None
            engine.state.max_iters = None
            engine.state.batch = None
            engine.state.output = self._last_output
            raise StopIteration
        self._last_output = None

    def _finish_iteration(self, engine: Engine) -> None:
        state = engine.state
        flags = Flag.ACTIVE
        if self._training_work() != self._work_before_iteration:
            flags |= Flag.TRAINS
        if state.iteration == state.max_iters and self.iterations != state.epoch_length:
            flags |= Flag.TERMINATE  # Ignite is about to terminate this rank's run by itself.
        result = self._agree(engine, _IN_EPOCH, flags)
        self._note_training(state, result)
        self._last_output = state.output if self.votes.extra_votes & Flag.AT_FETCH else None

    def _note_training(self, state: State, result: Flag) -> None:
        """Take the engine for a trainer from now on, if the result of a vote says that it trains on some rank."""
        if result & Flag.TRAINS and not self.trains:
            self.trains = True
            self._as_evaluator.close()
            self.lengths.cut_to_shortest(state)
            self.lengths.remember_limits(state)
            self.votes.extra_votes |= Flag.AT_FETCH

    def _finish_epoch(self, engine: Engine) -> bool:
        """Wait for the other ranks, and return whether they fire ``EPOCH_COMPLETED``. See Note [Draining]."""
        state = engine.state
        self._last_output = None
        self.votes.hold_stops(engine)
        while True:
            result = self.votes.vote(_IN_EPOCH, Flag.DONE)
            if not result & Flag.ACTIVE:
                break
            self._note_training(state, result)
            if result & (Flag.TERMINATE | Flag.SKIP_EPOCH_COMPLETED):
                self.lengths.restore_limits(state, self.trains, self.iterations)
                self.votes.apply_stops(engine, result & ~Flag.INTERRUPT)
                return False
            if self.trains and not result & STOPS:
                self.lengths.note_uneven(self.iterations)
        self.lengths.restore_limits(state, self.trains, self.iterations)
        self._drop_remaining_batches(engine)
        return True

    def _drop_remaining_batches(self, engine: Engine) -> None:
        """After an epoch that was cut short, have the next one start this rank's data afresh, like the others'."""
        if not self.lengths.uneven or self.lengths.length_is_given:
            return
        is_used_up = _ignite.length_of(engine.state.dataloader) == self.iterations
        ignite_restarts_data = self.votes.agreed_stops & Flag.END_EPOCH
        if not (is_used_up or ignite_restarts_data):
            _ignite.data_iterator.set(engine, iter(()))

    def _leave_epoch(self, engine: Engine) -> None:
        """Vote after ``EPOCH_COMPLETED``, and end the run on all ranks if any has reached its limit."""
        flags = Flag.FINISHED if _ignite.is_done(engine) else Flag.UNFINISHED
        if self.trains and self.iterations == 0 and engine.state.max_iters is not None:
            flags |= Flag.TERMINATE  # Empty epochs would never reach max_iters.
        result = self._agree(engine, "the end of an epoch", flags)
        if result & Flag.FINISHED and result & Flag.UNFINISHED:
            self.votes.apply_stops(engine, result | Flag.TERMINATE)

    # What goes into a vote

    def _training_work(self) -> int:
        """Return a count that rises with each gradient and each step, while the engine is taken for an evaluator."""
        if self.trains:
            return 0
        gradients = sum(sharded.schedule.reducer.arrivals for sharded in self._sharded_models)
        return gradients + self._optimizer_steps

    def _agree(self, engine: Engine, label: str, flags: Flag = Flag.NONE) -> Flag:
        return self.votes.agree(engine, label, flags | self._wanted_votes(engine))

    def _wanted_votes(self, engine: Engine) -> Flag:
        """Return the flags of the further votes that this rank needs in the next iteration."""
        group = self.votes.group
        if group.size == 1:
            return Flag.NONE
        handlers = _ignite.handlers.get(engine)
        wanted = Flag.NONE
        for event, flag in _OPTIONAL_VOTES.items():
            # Schedulers are the usual handlers of these events, and they neither stop a run nor read a weight.
            if any(not isinstance(handler, BaseParamScheduler) for handler, _, _ in handlers.get(event, ())):
                wanted |= flag
        if self.trains and _may_run_out(engine.state, self.lengths.batches_of(group.rank)):
            wanted |= Flag.AT_FETCH
        if handlers.get(Events.DATALOADER_STOP_ITERATION):
            wanted |= Flag.AT_FETCH
        return wanted


def _may_run_out(state: State, batches: int | None) -> bool:
    """Return whether the data can end inside an epoch. Ignite restarts any other data that ends early."""
    if state.dataloader is None:
        return False
    return not batches or state.epoch_length is None or isinstance(state.dataloader, Iterator)


def _iterations_done_at_epoch_start(engine: Engine) -> int:
    """Return the iterations that count as done in the epoch that starts. There are some if a run is resumed."""
    done = _ignite.first_iteration.get(engine)
    if done is not None:
        return done
    is_first_epoch_of_run = _ignite.data_iterator.get(engine) is None
    if is_first_epoch_of_run and engine.state.epoch_length:
        return engine.state.iteration % engine.state.epoch_length
    return 0
