"""``ZeroStatsHandler``: the handler for Ignite's loggers. The other ranks need no handler of their own."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy
import torch
from ignite.engine import Engine, Events
from ignite.handlers.base_logger import BaseHandler
from torch import Tensor

from ignite_zero._engine.extension import extension_of
from ignite_zero._handlers.loggers import Logger, Outlet
from ignite_zero._memory.pool import Moment
from ignite_zero._memory.tiers import TIERS
from ignite_zero._model.memory_stats import memory_stats
from ignite_zero._optim.optimizer import ZeroOptimizer

_MIB = 1024**2
_QUARTILES = {"min": 0.0, "q1": 0.25, "median": 0.5, "q3": 0.75, "max": 1.0}
_MOST_MOMENTS = 20_000  # A long evaluation may lie between two steps.


class ZeroStatsHandler(BaseHandler):
    """Logs memory, transfers, the gradient norm and the loss scale to any of Ignite's loggers.

    It may exist on one rank alone. Memory and transfers are that rank's; norms and histograms are of whole tensors.
    Make it before the run starts, so that the first step already computes the gradient norm.

    Args:
        optimizer: the ``ZeroOptimizer`` to report on, with its model.
        tag: the prefix of every name.
        parameter_norms: also log the 2-norm of each weight and gradient. This gathers them, one at a time, so the
            engine needs ``ZeroUpdate`` or ``ZeroJoin``.
        histograms: also log a histogram of each, in the same way. Outside TensorBoard it is given as quartiles.
        whitelist: prefixes of the parameter names that those two apply to; by default all.
        timeline: draw one step's memory in TensorBoard, on the first call, the second, the fourth and so on.
        global_step_transform: ``(engine, event_name) -> int``; by default the event's own count.

    Examples:
        .. code-block:: python

            if idist.get_rank() == 0:
                logger = TensorboardLogger(log_dir="runs/a")
                logger.attach(trainer, ZeroStatsHandler(optimizer), Events.ITERATION_COMPLETED(every=10))
    """

    def __init__(
        self,
        optimizer: ZeroOptimizer,
        tag: str = "zero",
        parameter_norms: bool = False,
        histograms: bool = False,
        whitelist: Sequence[str] | None = None,
        timeline: bool = True,
        global_step_transform: Callable[[Engine, str | Events], int] | None = None,
    ) -> None:
        if not isinstance(optimizer, ZeroOptimizer):
            raise TypeError(
                f"ZeroStatsHandler needs a ZeroOptimizer, and got {type(optimizer).__name__}. "
                "Pass the result of ZeroOptimizer(model, optimizer)."
            )
        if global_step_transform is not None and not callable(global_step_transform):
            raise TypeError(f"global_step_transform={global_step_transform!r} is not allowed. Give a function or None.")
        self.optimizer = optimizer
        self.tag = tag
        self.global_step_transform = global_step_transform
        self.parameter_norms = parameter_norms
        self.histograms = histograms
        self._prefixes = _checked_prefixes(optimizer._core.model, whitelist, parameter_norms or histograms)
        self._recorder = _TimelineRecorder(optimizer) if timeline else None
        self._timeline_calls = 0  # those with a logger that takes pictures
        self._outlets: dict[int, Outlet] = {}  # by the logger's id
        optimizer._core.report_norm()

    def __call__(self, engine: Engine, logger: Logger, event_name: str | Events) -> None:
        if id(logger) not in self._outlets:
            self._outlets[id(logger)] = Outlet(logger, self.tag)
        outlet = self._outlets[id(logger)]
        if self.global_step_transform:
            step = self.global_step_transform(engine, event_name)
        else:
            step = engine.state.get_event_attrib_value(event_name)
        outlet.log(dict(self._scalars()), step)
        self._draw(outlet, step)
        if self.parameter_norms or self.histograms:
            self._when_served(engine, functools.partial(self._log_parameters, outlet, step))

    def _when_served(self, engine: Engine, read: Callable[[], None]) -> None:
        """Call ``read`` just before the engine's next vote, at which the other ranks hand out their shards.

        Until then, a handler such as ``RunningAverage`` may keep them in a collective.
        """
        sync = extension_of(engine).sync
        if self.optimizer._core.group.size == 1:
            read()
        elif sync:
            sync.votes.defer(read)
        else:
            raise RuntimeError(
                "ZeroStatsHandler needs the other ranks' shards for parameter_norms and histograms, and nothing makes "
                "them wait for it. Call ZeroJoin(model).attach(trainer) on every rank."
            )

    def _scalars(self) -> Iterator[tuple[str, float]]:
        """Yield the name and value of each number that this rank knows by itself."""
        core = self.optimizer._core
        stats = memory_stats(core.model)
        for tier in TIERS:
            for kind, held in stats[tier].items():
                if held["peak"] or (tier, kind) == ("device", "total"):
                    yield f"{tier}_MiB/{kind}", held["current"] / _MIB
                    yield f"{tier}_peak_MiB/{kind}", held["peak"] / _MIB
        for route, size in stats["moved"].items():
            if size or route in ("gathered", "reduced"):
                yield f"moved_MiB/{route}", size / _MIB
        yield "wait_seconds", stats["wait_seconds"]
        if core.last_step.grad_norm is not None:
            yield "grad_norm", float(core.last_step.grad_norm)
        if core.loss_scale is not None:
            yield "loss_scale", core.loss_scale

    def _draw(self, outlet: Outlet, step: int) -> None:
        """Draw the last step's memory if this is the first call, the second, the fourth and so on."""
        if self._recorder is None or not self._recorder.has_stepped:
            return
        if outlet.writer is None:
            if not any(other.writer for other in self._outlets.values()):
                self._recorder.record(False)
            return
        self._timeline_calls += 1
        if self._recorder.moments and _is_power_of_two(self._timeline_calls):
            from ignite_zero._handlers.timeline import draw_timeline  # matplotlib is slow to import.

            picture = draw_timeline(self._recorder.moments, int(self.optimizer.config.host_memory or 0))
            outlet.writer.add_image(f"{self.tag}/memory_timeline", picture, step, dataformats="HWC")
        self._recorder.record(_is_power_of_two(self._timeline_calls + 1))  # only if the next call draws

    def _log_parameters(self, outlet: Outlet, step: int) -> None:
        numbers: dict[str, float] = {}
        for name, parameter in self.optimizer._core.model.named_parameters():
            if name.startswith(self._prefixes) and parameter.numel():
                numbers |= self._describe(outlet, step, "weights", name, parameter)
                if parameter.grad is not None:
                    numbers |= self._describe(outlet, step, "grads", name, parameter.grad)
        outlet.log(numbers, step)
        if outlet.writer:
            outlet.writer.flush()  # A later handler of the same event may have closed the logger already.

    @torch.no_grad()
    def _describe(self, outlet: Outlet, step: int, kind: str, name: str, tensor: Tensor) -> dict[str, float]:
        """Return the numbers to log for a tensor. A histogram is written at once, so that the tensor can go."""
        whole = tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)
        name = name.replace(".", "/")
        numbers = {f"{kind}_norm/{name}": whole.norm().item()} if self.parameter_norms else {}
        if not self.histograms:
            return numbers
        # TensorBoard refuses a histogram of NaNs, and an overflowed step must not end the run.
        finite = whole[whole.isfinite()]
        if not finite.numel():
            return numbers
        if outlet.writer:
            outlet.writer.add_histogram(f"{self.tag}/{kind}/{name}", finite, step)
        else:
            values = numpy.quantile(finite.real.numpy(), list(_QUARTILES.values())).tolist()
            numbers |= {f"{kind}/{name}/{label}": value for label, value in zip(_QUARTILES, values)}
        return numbers


class _TimelineRecorder:
    """Keeps the moments that the memory pool of the largest model has recorded between the last two steps.

    The optimizer refers to this object through a hook, so this object must not refer to the optimizer.
    """

    def __init__(self, optimizer: ZeroOptimizer) -> None:
        self.pool = max(optimizer._core.sharded_models, key=lambda sharded: len(sharded.chunks)).pool
        self.moments: list[Moment] = []
        self.has_stepped = False
        self.recording = False
        self.record(True)
        optimizer.register_step_post_hook(self._after_step)

    def record(self, on: bool) -> None:
        if on != self.recording:
            self.recording = on
            self._restart()

    def _after_step(self, *_: object) -> None:
        self.has_stepped = True
        if self.recording:
            self.moments = list(self.pool.timeline or self.moments)
            self._restart()

    def _restart(self) -> None:
        self.pool.timeline = collections.deque(maxlen=_MOST_MOMENTS) if self.recording else None


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _checked_prefixes(model: torch.nn.Module, whitelist: Sequence[str] | None, is_used: bool) -> tuple[str, ...]:
    """Return the prefixes of the parameter names to log, or raise if the ``whitelist`` would have no effect."""
    if whitelist is None:
        return ("",)
    if not is_used:
        raise ValueError("whitelist chooses among parameters, and none are logged. Set parameter_norms or histograms.")
    prefixes = (whitelist,) if isinstance(whitelist, str) else tuple(whitelist)
    names = [name for name, _ in model.named_parameters()]
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in names):
            raise ValueError(f"No parameter's name starts with {prefix!r}. The names are such as {names[0]!r}.")
    return prefixes
