"""The backwards and steps that ``ZeroUpdate`` runs for a trainer, one accumulation window after another.

A step must use the weighted mean of the window's losses. But the window's whole weight is known only at its end: a rank
may have no loss, and the data may run out. So each loss is divided by an estimate of that weight, and the gradients are
corrected before the step if the estimate was wrong. In a plain window it is exact, and nothing needs correcting.
"""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from ignite.engine import Engine, Events, State
from torch import Tensor

from ignite_zero._comm.group import RankGroup
from ignite_zero._engine.sync import EngineSync
from ignite_zero._handlers.events import COUNTERS, ZeroEvents
from ignite_zero._handlers.losses import check_loss, detached, share_weights
from ignite_zero._handlers.missing_loss import MissingLosses
from ignite_zero._model.contexts import join
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._optim.step import gradients_are_finite
from ignite_zero._tree import StateDict

# The estimate is renewed when it is this many times too low. Until then the losses are too large, which fp16 must bear.
_MOST_UNDERESTIMATE = 4
_STEPS = COUNTERS[ZeroEvents.STEP_COMPLETED]
_SKIPPED_STEPS = COUNTERS[ZeroEvents.STEP_SKIPPED]
_CLOSING_EVENTS = (Events.EPOCH_COMPLETED, Events.TERMINATE_SINGLE_EPOCH, Events.TERMINATE)


class Update(Protocol):
    """The settings of one ``ZeroUpdate``."""

    optimizer: ZeroOptimizer
    accumulation_steps: int
    output_transform: Callable[[Any], Tensor | None]
    loss_weight: Callable[[Engine], float | Tensor] | None


class AccumulationWindows:
    """The accumulation windows of one trainer. All ranks hold the same counts, since they run the same iterations.

    Args:
        size: the iterations of a full window.
    """

    def __init__(self, size: int, group: RankGroup) -> None:
        self._size = size
        self._group = group
        self._missing_losses = MissingLosses(group)
        self._updates: list[Update] = []
        self._has_had_weight = False  # whether any batch so far has added to a gradient
        # The present window.
        self._planned = 0  # iterations
        self._done = 0  # iterations whose backward has run
        self._weight = 0.0  # of its batches so far, as a mean over the ranks; without loss_weight, their number
        self._divisor = 0.0  # the estimate of its whole weight, by which the losses so far have been divided
        self._is_reopened = False  # whether it was loaded from a checkpoint, and has had no iteration since

    @property
    def is_open(self) -> bool:
        """Whether a backward has run whose step is still to come."""
        return self._done > 0

    @property
    def _optimizers(self) -> list[ZeroOptimizer]:
        return [update.optimizer for update in self._updates]

    def add(self, update: Update) -> None:
        """Step one more optimizer at the end of each window."""
        if any(optimizer is update.optimizer for optimizer in self._optimizers):
            raise ValueError("This trainer already has a ZeroUpdate for this optimizer. Attach it once.")
        if update.accumulation_steps != self._size:
            raise ValueError(
                f"accumulation_steps={update.accumulation_steps} differs from the {self._size} of this trainer's other "
                "ZeroUpdate. Give them the same, or write the step by hand and attach ZeroJoin."
            )
        if any(other.loss_weight != update.loss_weight for other in self._updates):
            raise ValueError("This trainer's other ZeroUpdate has another loss_weight. Give both the same function.")
        self._updates.append(update)

    def before_handlers(self, engine: Engine, event: Events, sync: EngineSync) -> None:
        """Do what is due before the handlers of one of the trainer's events."""
        if event is Events.ITERATION_STARTED:
            self._start_iteration(engine.state, done_in_epoch=sync.iterations - 1)
        elif event is Events.ITERATION_COMPLETED:
            self._backward(engine)
            if self._done == self._planned:
                self._step(engine)
        elif event in _CLOSING_EVENTS and self.is_open:
            self._step(engine)
        elif event is Events.STARTED:
            self._start_run(engine.state)
        if event is Events.EPOCH_COMPLETED and not (self._has_had_weight or getattr(engine.state, _STEPS)):
            warnings.warn(
                "ZeroUpdate has trained nothing so far, because each batch's loss was None or had a weight of 0. "
                "Return the loss from the process function.",
                stacklevel=2,
            )

    def abandon(self) -> None:
        """Close the window without a step. The next window clears its gradients."""
        self._is_reopened = False
        self._set_done(0)

    # Checkpoints

    def state_dict(self, state: State) -> dict[str, Any]:
        return {"steps": getattr(state, _STEPS), "skipped_steps": getattr(state, _SKIPPED_STEPS)}

    def load_state_dict(self, state: State, saved: StateDict) -> None:
        """Set the step counts. A checkpoint from a trainer without ``ZeroUpdate`` has none, so they are worked out."""
        self._is_reopened = False
        setattr(state, _STEPS, saved.get("steps", self._steps_implied_by(state)))
        setattr(state, _SKIPPED_STEPS, saved.get("skipped_steps", 0))

    def _steps_implied_by(self, state: State) -> int:
        if not state.epoch_length:
            return state.iteration // self._size
        whole_epochs, iterations_in_epoch = divmod(state.iteration, state.epoch_length)
        return whole_epochs * math.ceil(state.epoch_length / self._size) + iterations_in_epoch // self._size

    def counts(self) -> StateDict:
        """Return what ``reopen`` needs, beside the gradients, to go on with the open window."""
        return {"done": self._done, "weight": self._weight, "divisor": self._divisor}

    def reopen(self, counts: StateDict) -> None:
        """Go on with a saved window, whose gradients have been loaded."""
        self._weight = counts["weight"]
        self._divisor = counts["divisor"]
        self._has_had_weight |= self._weight > 0
        self._is_reopened = True
        self._set_done(counts["done"])

    # Opening a window

    def _start_run(self, state: State) -> None:
        if state.iteration == 0:
            self.load_state_dict(state, {})
        if not self._is_reopened:
            self.abandon()

    def _start_iteration(self, state: State, done_in_epoch: int) -> None:
        if self.is_open and not self._is_reopened:
            return
        if not self.is_open:
            # The ranks have voted since the last step, so whoever wanted to read its gradients has been served.
            for optimizer in self._optimizers:
                optimizer.zero_grad()
            self._weight = 0.0
            self._divisor = 0.0
        self._is_reopened = False
        self._planned = self._done + self._iterations_to_next_step(state, done_in_epoch)

    def _iterations_to_next_step(self, state: State, done_in_epoch: int) -> int:
        """Return the iterations up to the window's end, with the one that starts. Windows line up with the epoch."""
        iterations = self._size - done_in_epoch % self._size
        if state.epoch_length is not None and done_in_epoch < state.epoch_length:
            iterations = min(iterations, state.epoch_length - done_in_epoch)
        if state.max_iters is not None and state.iteration <= state.max_iters:
            iterations = min(iterations, state.max_iters - state.iteration + 1)
        return iterations

    # One iteration

    def _backward(self, engine: Engine) -> None:
        """Backpropagate the losses in the engine's output, and leave that output detached."""
        losses = self._distinct_losses(engine.state.output)
        weights = self._weights_by_rank(engine, has_loss=bool(losses))
        own_weight = weights[self._group.rank]
        if not own_weight:
            losses = []
        for loss in losses:
            check_loss(loss)
        batch_weight = math.fsum(weights) / self._group.size
        estimate = (self._weight + batch_weight) / (self._done + 1) * self._planned
        if estimate > _MOST_UNDERESTIMATE * self._divisor:
            self._change_divisor(estimate)
        optimizers = self._optimizers
        with_lowest_scale = min(optimizers, key=lambda optimizer: optimizer._core.loss_scale or math.inf)
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                if self._done + 1 < self._planned:
                    stack.enter_context(optimizer.no_sync())
                if not all(weights):  # A rank without a backward serves the others.
                    stack.enter_context(join(optimizer._core.model))
            for loss in losses:
                with_lowest_scale.backward(loss if self._divisor == own_weight else loss / (self._divisor / own_weight))
            if self._updates[0].loss_weight is None:  # Nothing has told the ranks yet which of them have no loss.
                batch_weight -= self._missing_losses.count(has_loss=bool(losses)) / self._group.size
        self._weight += batch_weight
        self._has_had_weight |= batch_weight > 0
        self._set_done(self._done + 1)
        if self._done == self._planned:  # Handlers of BACKWARD_COMPLETED are to see the gradients of the step.
            self._change_divisor(self._weight)
        engine.state.output = detached(engine.state.output)
        engine.fire_event(ZeroEvents.BACKWARD_COMPLETED)

    def _distinct_losses(self, output: Any) -> list[Any]:
        """Return the losses of all updates. A transform or a loss that several of them share counts once."""
        if output is None:
            return []
        transforms = {id(update.output_transform): update.output_transform for update in self._updates}
        losses = [transform(output) for transform in transforms.values()]
        return list({id(loss): loss for loss in losses if loss is not None}.values())

    def _weights_by_rank(self, engine: Engine, has_loss: bool) -> list[float]:
        """Return each rank's weight for this batch. Call it on every rank."""
        loss_weight = self._updates[0].loss_weight
        if loss_weight is None:
            return [1.0] * self._group.size
        own_weight = loss_weight(engine) if has_loss else 0.0
        return share_weights(self._group, own_weight, engine.state.iteration)

    def _change_divisor(self, divisor: float) -> None:
        """Make the gradients so far what they would be if the losses had been divided by ``divisor``."""
        if not divisor:  # The window has no gradients.
            return
        if self._divisor not in (0, divisor):
            factor = self._divisor / divisor
            for optimizer in self._optimizers:
                optimizer._core.edit_gradients(lambda piece: piece.mul_(factor), hash(factor))
        self._divisor = divisor

    # Closing a window

    def _step(self, engine: Engine) -> None:
        """Step all optimizers or none, and fire the event that says which."""
        optimizers = self._optimizers
        self._change_divisor(self._weight)  # The window may have ended early, as when the data ran out.
        all_must_skip = len(optimizers) > 1 and self._any_would_skip()
        for optimizer in optimizers:
            if not self._weight:
                optimizer._core.note_omitted_step()
                continue
            if all_must_skip:
                optimizer._core.skip_next_step()
            optimizer.step()
        self._is_reopened = False
        self._set_done(0)
        was_skipped = any(optimizer._core.last_step.skipped for optimizer in optimizers)
        event = ZeroEvents.STEP_SKIPPED if was_skipped else ZeroEvents.STEP_COMPLETED
        counter = COUNTERS[event]
        setattr(engine.state, counter, getattr(engine.state, counter) + 1)
        engine.fire_event(event)

    def _any_would_skip(self) -> bool:
        """Return whether an optimizer would skip its step for gradients that are not finite. Call it on every rank."""
        for optimizer in self._optimizers:
            core = optimizer._core
            may_skip = core.loss_scale or core.config.skip_nonfinite
            if may_skip and not gradients_are_finite(core, core.gradient_norm()):
                return True
        return False

    def _set_done(self, done: int) -> None:
        self._done = done
        for optimizer in self._optimizers:
            optimizer._core.in_window = done > 0
