"""``ZeroUpdate``: the handler that turns a trainer's losses into steps. ``windows.py`` does the work."""

import numbers
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine
from torch import Tensor

from ignite_zero._engine.extension import extend, is_stock_trainer, sync_of
from ignite_zero._handlers.events import COUNTERS, ZeroEvents
from ignite_zero._handlers.join import ZeroJoin
from ignite_zero._handlers.losses import find_loss
from ignite_zero._handlers.windows import AccumulationWindows
from ignite_zero._optim.optimizer import ZeroOptimizer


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
        output_transform: Callable[[Any], Tensor | None] = find_loss,
        loss_weight: Callable[[Engine], float | Tensor] | None = None,
    ) -> None:
        if not isinstance(optimizer, ZeroOptimizer):
            raise TypeError(
                f"ZeroUpdate needs a ZeroOptimizer, and got {type(optimizer).__name__}. "
                "Wrap yours first: ZeroOptimizer(model, optimizer)."
            )
        is_integer = isinstance(accumulation_steps, numbers.Integral) and not isinstance(accumulation_steps, bool)
        if not is_integer or accumulation_steps < 1:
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
        extension = extend(trainer)
        if is_stock_trainer(trainer):
            raise TypeError("A trainer from create_supervised_trainer steps by itself, so it needs ZeroJoin instead.")
        if not isinstance(extension.windows, AccumulationWindows):
            trainer.register_events(*ZeroEvents, event_to_attr=COUNTERS)
            extension.windows = AccumulationWindows(self.accumulation_steps, self.optimizer._core.group)
            extension.windows.load_state_dict(trainer.state, {})
        extension.windows.add(self)
        sync_of(trainer).trains = True
        ZeroJoin(self.optimizer._core.model).attach(trainer)
