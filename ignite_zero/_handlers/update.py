"""The handler that turns a trainer's losses into steps."""

import contextlib
import copy
import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from ignite.engine import Engine, EventEnum, Events, State
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._engine.extension import extension_of, is_stock_trainer, sync_of
from ignite_zero._engine.sync import EngineSync
from ignite_zero._handlers.join import ZeroJoin
from ignite_zero._handlers.missing_loss import MissingLosses
from ignite_zero._ignite import Event
from ignite_zero._model.contexts import join
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._optim.step import gradients_are_finite
from ignite_zero._tree import StateDict


class ZeroEvents(EventEnum):
    """Events that ``ZeroUpdate`` fires on every rank, before the iteration's ``ITERATION_COMPLETED`` handlers.

    A filter such as ``every=`` counts the event itself: ``STEP_COMPLETED(every=10)`` is every tenth step.

    Examples:
        .. code-block:: python

            trainer.add_event_handler(ZeroEvents.STEP_COMPLETED, lambda: scheduler.step())
    """

    BACKWARD_COMPLETED = "zero_backward_completed"
    """After each micro-batch's backward. Counted by ``state.iteration``."""
    STEP_COMPLETED = "zero_step_completed"
    """After the weights were updated. Counted by ``state.zero_steps``."""
    STEP_SKIPPED = "zero_step_skipped"
    """Instead of ``STEP_COMPLETED`` when fp16 gradients overflowed, when ``skip_nonfinite`` applied, or when the
    window had no loss or a ``loss_weight`` of 0. Counted by ``state.zero_skipped_steps``."""


_COUNTERS = {
    ZeroEvents.BACKWARD_COMPLETED: "iteration",
    ZeroEvents.STEP_COMPLETED: "zero_steps",
    ZeroEvents.STEP_SKIPPED: "zero_skipped_steps",
}

_MOST_UNDERESTIMATE = 4  # of a window's weight, which makes the losses that much too large for fp16 until the step


def _find_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss", output)
    if isinstance(output, list | tuple) and output and not hasattr(output, "loss"):
        return output[0]
    return getattr(output, "loss", output)


class ZeroUpdate:
    """Does backward, accumulation and step for a trainer whose process function only returns the loss.

    It acts before every ``ITERATION_COMPLETED`` handler and leaves ``state.output`` detached. A step uses the mean
    loss of a window of ``accumulation_steps`` iterations. Windows are counted from the start of the epoch, and the end
    of an epoch or of the run closes a short one. Gradients stay readable until the next window starts. It includes
    ``ZeroJoin``.

    For several optimizers, attach one each. Every distinct loss is then backpropagated once, before any of them steps.

    Args:
        optimizer: a ``ZeroOptimizer``. Its ``max_grad_norm`` setting clips.
        accumulation_steps: iterations in a window.
        output_transform: takes the loss from the output. By default it is the output itself, its first item, or its
            ``"loss"`` key or attribute. A batch whose loss is ``None`` adds nothing, on one rank or on all.
        loss_weight: takes the engine and gives the weight of this batch's loss, such as its number of counted tokens.
            A step is then that of the weighted mean over the window and the ranks. A batch of weight 0 adds nothing,
            even if its loss is NaN.

    Examples:
        .. code-block:: python

            trainer = Engine(lambda engine, batch: loss_fn(model(batch[0]), batch[1]))
            ZeroUpdate(optimizer, accumulation_steps=4).attach(trainer)
    """

    def __init__(
        self,
        optimizer: ZeroOptimizer,
        accumulation_steps: int = 1,
        output_transform: Callable[[Any], Tensor | None] = _find_loss,
        loss_weight: Callable[[Engine], float | Tensor] | None = None,
    ) -> None:
        if not isinstance(optimizer, ZeroOptimizer):
            raise TypeError(
                f"ZeroUpdate needs a ZeroOptimizer, and got {type(optimizer).__name__}. "
                "Wrap yours first: ZeroOptimizer(model, optimizer)."
            )
        whole = isinstance(accumulation_steps, numbers.Integral) and not isinstance(accumulation_steps, bool)
        if not whole or accumulation_steps < 1:
            raise ValueError(
                f"accumulation_steps={accumulation_steps!r} is not allowed. Give a whole number of at least 1."
            )
        if not callable(output_transform):
            raise TypeError(
                f"output_transform={output_transform!r} is not allowed. Give a function from the output to the loss."
            )
        if not (loss_weight is None or callable(loss_weight)):
            raise TypeError(
                f"loss_weight={loss_weight!r} is not allowed. Give a function from the engine to the batch's weight."
            )
        self.optimizer = optimizer
        self.loss_weight = loss_weight
        self.accumulation_steps = int(accumulation_steps)
        self.output_transform = output_transform

    def attach(self, trainer: Engine) -> None:
        """Attach to ``trainer`` on every rank, and register ``ZeroEvents`` on it."""
        sync = sync_of(trainer)
        extension = extension_of(trainer)
        if is_stock_trainer(trainer):
            raise TypeError("A trainer from create_supervised_trainer steps by itself, so it needs ZeroJoin instead.")
        if not isinstance(extension.windows, _Windows):
            trainer.register_events(*ZeroEvents, event_to_attr=_COUNTERS)
            extension.windows = _Windows(self.accumulation_steps, MissingLosses(self.optimizer._core.group))
            extension.windows.load_state_dict(trainer.state, {})
        extension.windows.add(self)
        sync.trains = True
        ZeroJoin(self.optimizer._core.model).attach(trainer)

    def _weights(self, engine: Engine, has_loss: bool) -> list[float]:
        """Return each rank's weight for this batch. Call it on every rank."""
        group = self.optimizer._core.group
        if self.loss_weight is None:
            return [1.0] * group.size
        mine = self.loss_weight(engine) if has_loss else 0.0
        is_number = isinstance(mine, numbers.Real) or (isinstance(mine, Tensor) and mine.numel() == 1)
        weights: list[float | str] = group.share("loss_weight", float(mine) if is_number else repr(mine))
        for rank, weight in zip(group.ranks, weights):
            if isinstance(weight, str) or not 0 <= weight < math.inf:
                raise ValueError(
                    f"loss_weight returned {weight} on rank {rank}, at iteration {engine.state.iteration}. Return one "
                    "finite number of at least 0, such as the batch's number of counted tokens."
                )
        return list(map(float, weights))

    def _loss(self, output: Any) -> Any:
        return None if output is None else self.output_transform(output)

    @staticmethod
    def _check_loss(loss: object) -> None:
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"ZeroUpdate needs the loss as a tensor, and found {type(loss).__name__}. Return it from the process "
                "function without .item(): alone, as the first item or under the key 'loss'. Or pass output_transform."
            )
        if loss.numel() != 1:
            raise ValueError(
                f"ZeroUpdate needs one number as the loss, and found a tensor of shape {tuple(loss.shape)}. "
                "Reduce it, as with .mean(), or pass an output_transform that picks the loss."
            )
        if not loss.requires_grad:
            raise ValueError(
                "ZeroUpdate found a loss that needs no gradient. Return it without .detach(), compute it outside "
                "torch.no_grad(), and leave some parameter unfrozen."
            )


class _Windows:
    """The accumulation windows of one trainer. All ranks hold the same counts, since they run the same iterations.

    Attributes:
        weight: that of the window's batches so far, as a mean over the ranks. Without ``loss_weight``, their number.
        divisor: what the weighted losses have been divided by. It is an estimate of the window's whole weight.
    """

    def __init__(self, size: int, missing_losses: MissingLosses) -> None:
        self.size = size
        self._missing_losses = missing_losses
        self._has_had_weight = False
        self.updates: list[ZeroUpdate] = []
        self.planned = self.done = 0
        self.weight = self.divisor = 0.0

    def add(self, update: ZeroUpdate) -> None:
        if any(other.optimizer is update.optimizer for other in self.updates):
            raise ValueError("This trainer already has a ZeroUpdate for this optimizer. Attach it once.")
        if update.accumulation_steps != self.size:
            raise ValueError(
                f"accumulation_steps={update.accumulation_steps} differs from the {self.size} of this trainer's other "
                "ZeroUpdate. Give them the same, or write the step by hand and attach ZeroJoin."
            )
        if any(other.loss_weight != update.loss_weight for other in self.updates):
            raise ValueError("This trainer's other ZeroUpdate has another loss_weight. Give both the same function.")
        self.updates.append(update)

    def before(self, engine: Engine, event: Event, sync: EngineSync) -> None:
        if event is Events.ITERATION_STARTED and not self.done:
            self._open(engine.state, sync.iterations - 1)
        elif event is Events.ITERATION_COMPLETED:
            self._backward(engine)
            if self.done == self.planned:
                self._step(engine)
        elif event in (Events.EPOCH_COMPLETED, Events.TERMINATE_SINGLE_EPOCH, Events.TERMINATE) and self.done:
            self._step(engine)
        elif event is Events.STARTED:
            self.abandon()
            if engine.state.iteration == 0:
                self.load_state_dict(engine.state, {})
        if event is Events.EPOCH_COMPLETED and not (self._has_had_weight or vars(engine.state)["zero_steps"]):
            warnings.warn(
                "ZeroUpdate has trained nothing so far, because each batch's loss was None or had a weight of 0. "
                "Return the loss from the process function.",
                stacklevel=2,
            )

    def abandon(self) -> None:
        self._set_done(0)

    def state_dict(self, state: State) -> dict[str, int]:
        return {"steps": vars(state)["zero_steps"], "skipped_steps": vars(state)["zero_skipped_steps"]}

    def load_state_dict(self, state: State, saved: StateDict) -> None:
        """Set the step counts. A checkpoint from a trainer without ``ZeroUpdate`` has none, so they are worked out."""
        epochs, rest = divmod(state.iteration, state.epoch_length) if state.epoch_length else (0, state.iteration)
        steps = epochs * math.ceil((state.epoch_length or 0) / self.size) + rest // self.size
        vars(state).update(zero_steps=saved.get("steps", steps), zero_skipped_steps=saved.get("skipped_steps", 0))

    def _open(self, state: State, in_epoch: int) -> None:
        # The ranks have voted since the last step, so whoever wanted to read its gradients has been served.
        for update in self.updates:
            update.optimizer.zero_grad()
        self.weight = self.divisor = 0.0
        # After a resume inside a window, a shorter one realigns the later ones.
        self.planned = self.size - in_epoch % self.size
        if state.epoch_length is not None and in_epoch < state.epoch_length:
            self.planned = min(self.planned, state.epoch_length - in_epoch)
        if state.max_iters is not None and state.iteration <= state.max_iters:
            self.planned = min(self.planned, state.max_iters - state.iteration + 1)

    def _backward(self, engine: Engine) -> None:
        first = self.updates[0]
        group = first.optimizer._core.group
        by_transform = {id(update.output_transform): update for update in self.updates}
        found = [update._loss(engine.state.output) for update in by_transform.values()]
        losses = list({id(loss): loss for loss in found if loss is not None}.values())
        weights = first._weights(engine, has_loss=bool(losses))
        mine = weights[group.rank]
        if not mine:
            losses = []
        for loss in losses:
            first._check_loss(loss)
        batch_weight = math.fsum(weights) / group.size
        estimate = (self.weight + batch_weight) / (self.done + 1) * self.planned
        if estimate > _MOST_UNDERESTIMATE * self.divisor:
            self._divide_by(estimate)
        optimizers = [update.optimizer for update in self.updates]
        scaling = min(optimizers, key=lambda optimizer: optimizer._core.loss_scale or math.inf)
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                if self.done + 1 < self.planned:
                    stack.enter_context(optimizer.no_sync())
                if not all(weights):  # A rank without a backward serves the others.
                    stack.enter_context(join(optimizer._core.model))
            for loss in losses:
                scaling.backward(loss if self.divisor == mine else loss / (self.divisor / mine))
            if first.loss_weight is None:  # Nothing has told the ranks yet which of them have no loss.
                batch_weight -= self._missing_losses.count(has_loss=bool(losses)) / group.size
        self.weight += batch_weight
        self._has_had_weight |= batch_weight > 0
        self._set_done(self.done + 1)
        if self.done == self.planned:
            self._divide_by(self.weight)
        engine.state.output = _detached(engine.state.output)
        engine.fire_event(ZeroEvents.BACKWARD_COMPLETED)

    def _divide_by(self, divisor: float) -> None:
        """Make the gradients so far what they would be if the losses had been divided by that."""
        if not divisor:  # The window has no gradients.
            return
        if self.divisor not in (0, divisor):
            factor = self.divisor / divisor
            for update in self.updates:
                update.optimizer._core.edit_gradients(lambda piece: piece.mul_(factor), hash(factor))
        self.divisor = divisor

    def _step(self, engine: Engine) -> None:
        optimizers = [update.optimizer for update in self.updates]
        self._divide_by(self.weight)  # the window may have ended without notice
        cores = [optimizer._core for optimizer in optimizers]
        may_skip = [core for core in cores if core.loss_scale or core.config.skip_nonfinite]
        overflow = len(cores) > 1 and not all(gradients_are_finite(core, core.gradient_norm()) for core in may_skip)
        for optimizer in optimizers:
            if self.weight:
                if overflow:
                    optimizer._core.skip_next_step()
                optimizer.step()
            else:
                optimizer._core.note_omitted_step()
        self._set_done(0)
        skipped = any(core.last_step.skipped for core in cores)
        event = ZeroEvents.STEP_SKIPPED if skipped else ZeroEvents.STEP_COMPLETED
        setattr(engine.state, _COUNTERS[event], getattr(engine.state, _COUNTERS[event]) + 1)
        engine.fire_event(event)

    def _set_done(self, done: int) -> None:
        self.done = done
        for update in self.updates:
            update.optimizer._core.in_window = done > 0


def _detached(output: Any) -> Any:
    """The same structure without the graph. Containers are copied, since the user may still hold them."""

    def leaf(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach() if value.requires_grad else value
        if isinstance(value, MutableMapping):
            result = copy.copy(value)
            for key, item in value.items():
                result[key] = _detached(item)
            return result
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            record = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(record, field.name, _detached(getattr(value, field.name, None)))
            return record
        return value

    return _torch.tree_map(leaf, output)
