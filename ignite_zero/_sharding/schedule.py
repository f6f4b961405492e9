"""What happens at each moment of a training step, from the first use of a weight to the end of the update.

The hooks in ``_model`` only report these moments. The update between ``before_step`` and ``after_step`` is
``_optim/step.py``. At stages 1 and 2 every chunk is resident, so the first transfer of a step is in ``on_gradient``.

Each moment acts inside the model's context, which admits one thread at a time and puts the work on the compute stream.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.request import Phase, Request
from ignite_zero._sharding import idle, server
from ignite_zero._sharding.chunk import Chunk, Chunks
from ignite_zero._sharding.chunk_kinds import ShardedChunk
from ignite_zero._sharding.clock import StepClock
from ignite_zero._sharding.context import ChunkContext
from ignite_zero._sharding.gatherer import Gatherer
from ignite_zero._sharding.generation import Generation
from ignite_zero._sharding.norms import Norms
from ignite_zero._sharding.prefetch import Prefetcher
from ignite_zero._sharding.reducer import Reducer


class _ThisThread(threading.local):
    open_calls = 0  # the calls of sharded modules that have not returned


this_thread = _ThisThread()


def current_phase() -> Phase:
    """Return where in a step this thread is. Outside forward and backward, any use of a weight is a read."""
    if _torch.backward_id() != -1:
        return Phase.BACKWARD
    return Phase.FORWARD if this_thread.open_calls else Phase.READ


class Schedule:
    """One model's side of a step. It alone sends that model's requests.

    Attributes:
        history: a digest of the requests that were carried out without a meeting, under ``lockstep=True``.
        has_optimizer: whether the model had one at its last forward. Otherwise its step ends with its backward.
    """

    def __init__(self, context: ChunkContext, chunks: Chunks) -> None:
        self.context = context
        self._coordinator = context.group.coordinator
        self.gatherer = Gatherer(context.config.max_live_parameters if context.config.stage == 3 else None)
        self.prefetcher = Prefetcher(context, chunks, self.gatherer)
        self.reducer = Reducer(context, chunks)
        self.server = server.Server(context, chunks, self.gatherer, self.reducer)
        self._generation = Generation(context, chunks, self.gatherer)
        self.has_optimizer = True
        self.clock = StepClock(context.pool, self._coordinator)
        self.history = 0
        self._uneven = 0  # the number of ``uneven_calls`` blocks that are open
        self._refusals = 0  # the coordinator's count of refusals when the forward began
        self._backward = -1  # the id of the last backward that this model took part in

    # Forward, and the weights in backward

    def before_forward(self, inputs: Callable[[], Iterable[Tensor]]) -> None:
        """Begin the outermost call of the model. ``inputs`` returns the tensors that the call was given."""
        self._refusals = self._coordinator.refusals
        if _torch.backward_id() != -1:
            return
        self.clock.start("forward")
        if torch.is_grad_enabled():
            Generation.end_all()
        elif self.gatherer.cap:
            self._generation.note_call(inputs())
        pool = self.context.pool
        if pool.headroom:
            pool.headroom.expect(sum(tensor.numel() for tensor in inputs()))
            with self.context, _torch.internal_ops():
                pool.moment("forward")

    def before_use(self, chunk: Chunk) -> None:
        """Have a chunk in its full buffer until ``after_use``, for a block's call or a weight that backward unpacks."""
        self.context.check_alive()
        with self.context:
            chunk.pin()
            if not isinstance(chunk, ShardedChunk) or chunk.held_by_all:
                return
            try:
                phase = current_phase()
                if phase == Phase.BACKWARD:
                    self.join_backward()
                # Under lockstep all ranks must have the same trace, so uses inside ``uneven_calls`` are not recorded.
                traced = phase != Phase.READ and not (self.context.config.lockstep and self._uneven)
                new_moment = traced and self.prefetcher.record(chunk, phase)
                # The full buffer is reserved before any meeting, so that a refusal leaves no rank inside a transfer.
                # With ``shard_size=1`` that makes the chunk present, whatever this rank had evicted.
                if chunk.lease is None:
                    self.gatherer.reserve(chunk)
                # A rank sends its request even if it has the chunk cached. Another rank may have evicted the chunk
                # and need this rank's shard, and a pass can be replayed only if its requests ignore the caches.
                is_agreed = (self.context.number, chunk.index, phase) in self._coordinator.agreed
                if not (chunk.present and (is_agreed or self._generation.keeps_weights)):
                    self._gather(chunk, phase)
                if new_moment:
                    self.prefetcher.start_uploads(chunk)
                chunk.wait()
            except BaseException:
                self.after_use(chunk)
                raise

    def is_still_ready(self, chunk: ShardedChunk) -> bool:
        """Return whether this backward has just used the chunk, so that ``before_use`` would have nothing to do."""
        context = self.context
        use = (chunk.index, Phase.BACKWARD)
        if self.prefetcher.last_use != use or self._backward != _torch.backward_id() or not context.alive:
            return False
        if not chunk.present or chunk.lease is None or chunk.lease.allocation.writers:
            return False
        if (context.number, *use) not in self._coordinator.agreed or _torch.count_dispatch_modes():
            return False
        return not context.pool.streams.real or context.pool.streams.is_only_stream()

    def _gather(self, chunk: ShardedChunk, phase: Phase) -> None:
        """Gather a chunk and those that come next. In backward, the same request reduces a complete chunk."""
        ahead = self.prefetcher.reserve_ahead(chunk) if phase != Phase.READ else []
        reduce = self.reducer.complete(other_than=chunk) if phase == Phase.BACKWARD else None
        try:
            self._request(server.gather(chunk, phase, ahead, reduce), f"the gather of {chunk.name}")
        finally:
            for later in ahead:
                if not (later.present or later.pins):  # the ranks did not agree to prefetch this chunk
                    later.release()

    def after_use(self, chunk: Chunk) -> None:
        """End a use of a chunk. The chunk stays cached until the cap or a budget needs its room."""
        with self._coordinator.lock:
            chunk.unpin()
            if self.context.config.lockstep and current_phase() == Phase.READ:
                self._release_all()  # a stray read must not leave the ranks' caches different

    def after_forward(self, gathers: bool, ends_step: bool) -> None:
        """End the outermost call of the model.

        Args:
            gathers: whether the module that was called has weights that must be gathered.
            ends_step: whether no backward and no update will follow.
        """
        failed = self.context.group.connection.failure or self._coordinator.refusals != self._refusals
        with self.context:
            skips_fence = self._generation.may_skip_fence() and not self._coordinator.in_a_pass
            if gathers and self.gatherer.cap and not (failed or skips_fence):
                # Otherwise a rank that has skipped a layer would leave while the others still need its shards.
                self._fence(Phase.FORWARD_END, "the end of forward")
            self.clock.stop("forward")
            if ends_step:
                self._end_step()

    # Backward

    def on_gradient(self, chunk: Chunk, index: int, gradient: Tensor) -> None:
        """Take one parameter's gradient from autograd, and reduce the chunks that are due."""
        if gradient.layout != torch.strided or self.context.config.precision == "fp16":
            self.reducer.check(chunk.members[index].name, gradient)
        with self.context:
            if self._backward != _torch.backward_id():
                self.join_backward()
            for due in self.reducer.add(chunk, index, gradient):
                request = server.reduce(due)
                if self._coordinator.must_put_off(request):
                    self.reducer.put_off(due)
                else:
                    self._request(request, f"the reduce of {due.name}")

    @staticmethod
    def after_backward(schedules: list[Schedule]) -> None:
        """End a backward for all the models that it has reached: the last reduces, a fence, and the releases."""
        for schedule in schedules:
            schedule._reduce(schedule.reducer.remaining())
        for schedule in schedules:
            if schedule.reducer.has_deferred() and not schedule._in_lockstep:
                schedule._request(server.deferred(schedule.context), "the end of backward")
        one_for_each_group = {schedule._coordinator: schedule for schedule in schedules}
        for schedule in one_for_each_group.values():
            schedule._fence(Phase.BACKWARD_END, "the end of backward")
        for schedule in schedules:
            schedule.reducer.finish_reduces()
            schedule.release_weights()
            schedule.clock.stop("backward")
            if not schedule.has_optimizer:
                schedule._end_step()

    # The optimizer's step

    def before_step(self) -> None:
        """Release the weights that the step will change, and reduce any gradient that still waits.

        This comes before the ranks meet for the step, so that no rank still maps a shard that another one updates.
        """
        self.clock.start("update")
        self.clock.report_waiting()
        Generation.end_all()
        self.gatherer.release_cached(keep=lambda chunk: self.gatherer.keeps and not chunk.gradients.is_trained())
        self.release_weights()
        self._reduce(self.reducer.remaining())

    def after_step(self) -> None:
        self.reducer.note_step()
        self.release_weights()
        self.clock.stop("update")
        self._end_step()

    # What the user may do between those moments

    def read_master(self, chunk: Chunk, index: int) -> Tensor:
        """Return one whole weight in full precision, on the CPU."""
        label = f"state_dict(), for {chunk.members[index].name!r}"
        whole = self._request(server.read_master(chunk, index), label)
        assert whole is not None
        return whole

    def read_on_device(self, chunk: Chunk, index: int) -> Tensor:
        """Return one whole weight in full precision, flat and on the device."""
        with self.context:
            flat = self._request(server.read_on_device(chunk, index), f"a read of {chunk.members[index].name!r}")
        assert flat is not None
        return flat

    def read_gradient(self, chunk: Chunk, index: int) -> Tensor:
        """Return one whole gradient, on the CPU."""
        label = f"a read of the gradient of {chunk.members[index].name!r}"
        whole = self._request_after_backward(server.read_gradient(chunk, index), label)
        assert whole is not None
        return whole

    def catch_up(self) -> None:
        """Serve the other ranks' reduces for each backward that has reached no weight here. See ``idle.py``.

        It is called before gradients are read or edited.
        """
        if _torch.backward_id() == -1:
            for _ in range(self.reducer.take_idle_backwards()):
                with self.context, _torch.internal_ops():
                    Schedule.after_backward([self])

    def gradient_norms(self, order: float) -> Norms:
        """Return the norm of every whole gradient. It takes a meeting, unless no gradient has changed since."""
        if order in self.reducer.norms:
            self.catch_up()  # a backward on the other ranks may have changed the gradients
        if order not in self.reducer.norms:
            self._request_after_backward(server.norms(self.context, order), "the gradient norm")
        return self.reducer.norms[order]

    def sync_gradients(self) -> None:
        """Get every rank's gradients into the shards before an edit, also those of a rank with more micro-batches."""
        if self.reducer.synced:
            self.catch_up()
        self._reduce(self.reducer.remaining())
        if not self.reducer.synced and (self.reducer.has_deferred() or not self._in_lockstep):
            self._request_after_backward(server.sync(self.context), "an edit of the gradients")
        self.reducer.finish_reduces()

    @contextlib.contextmanager
    def uneven_calls(self) -> Iterator[None]:
        """Let ranks call the model different numbers of times. Meanwhile they meet even under ``lockstep=True``."""
        self._uneven += 1
        try:
            yield
        finally:
            self._uneven -= 1
        if self.context.alive and self._in_lockstep:
            self._release_all()  # back in lockstep, every rank must hold the same chunks

    @contextlib.contextmanager
    def held_by_all(self, chunk: Chunk) -> Iterator[None]:
        """Keep a chunk gathered, outside the cap. All ranks enter this, so uses of the chunk need no meeting."""
        with chunk.outside_cap():
            with _torch.internal_ops():
                self.before_use(chunk)
            chunk.begin_hold()
            try:
                yield
            finally:
                chunk.end_hold()

    def release_weights(self) -> None:
        """Give back what a pass has gathered and uploaded. Gathered weights stay if ``Gatherer.keeps`` is set."""
        with self.context:
            self.gatherer.release_cached(keep=lambda chunk: self.gatherer.keeps)
            self.prefetcher.cancel()
            self.context.pool.drop_large()

    def _release_all(self) -> None:
        with self.context:
            self.gatherer.release_cached()
            self.prefetcher.cancel()

    # Sending requests

    @property
    def _in_lockstep(self) -> bool:
        return self.context.config.lockstep and not self._uneven

    def _needs_no_meeting(self, request: Request) -> bool:
        return self._in_lockstep and request.phase in (Phase.FORWARD, Phase.BACKWARD)

    def _request(self, request: Request, label: str) -> Tensor | None:
        """Have a request carried out on all ranks, and return its result. ``label`` names the wait in errors."""
        group = self.context.group
        if group.size > 1 and not (self.context.config.lockstep and self._needs_no_meeting(request)):
            with self.context.pool.waiting:
                return self._coordinator.ask(request, label, group.timeout)
        self.history = hash((self.history, request)) if group.size > 1 else 0
        with _torch.internal_ops(), group.connection.transferring():
            return self.server.serve(request, mine=True)

    def _request_after_backward(self, request: Request, label: str) -> Tensor | None:
        """Send a request about gradients. It sorts after backward, so it waits for ranks with more micro-batches."""
        self._reduce(self.reducer.remaining())
        served = self.reducer.served
        result = self._request(request, label)
        if self.reducer.served != served and not self.server.unanimous:
            raise RuntimeError(
                f"This rank alone is at {label}, and the others have gone on to another backward. "
                "Read gradients on every rank, or log them with ZeroStatsHandler."
            )
        return result

    def _reduce(self, due: Iterator[Chunk]) -> None:
        for chunk in due:
            self._request(server.reduce(chunk), f"the reduce of {chunk.name}")

    def _fence(self, phase: Phase, label: str) -> None:
        """Serve the other ranks until none of them needs anything from before ``phase``."""
        if self.context.group.size > 1 and not self._in_lockstep:
            self._request(Request(phase), label)
        self._coordinator.forget_agreed()

    def _end_step(self) -> None:
        self.context.pool.end_step()
        self.clock.end_step()
        self.context.backend.after_step()

    def join_backward(self) -> None:
        """Have the running backward, if there is one, end with ``after_backward`` for this model."""
        backward = _torch.backward_id()
        if backward not in (-1, self._backward):
            self._backward = backward
            self.clock.start("backward")
            new = _BackwardEnd()
            end = _backward_ends.setdefault(backward, new)  # in one call, since autograd has a thread for each device
            if end is new:
                idle.note_backward()
                Generation.end_all()
                _torch.after_backward(end)
            end.schedules[self] = None


class _BackwardEnd:
    """The callback at the end of one backward. Autograd owns it, so a backward that fails leaves nothing behind."""

    def __init__(self) -> None:
        self.schedules: dict[Schedule, None] = {}  # an ordered set
        self._has_ended = False

    def __del__(self) -> None:
        """Log the advice if the backward ran out of memory. The library cannot catch ``loss.backward()``'s error."""
        if not self._has_ended and self.schedules:
            next(iter(self.schedules)).context.pool.advice.log_if_out_of_memory()

    def __call__(self) -> None:
        self._has_ended = True
        node = _torch.running_node()
        if node is not None:  # this backward was a reentrant checkpoint's, and the outer backward goes on
            node.register_hook(self._join_outer)
            return
        with _torch.internal_ops():
            Schedule.after_backward(list(self.schedules))

    def _join_outer(self, *gradients: object) -> None:
        """Hand the models over to the outer backward, so that its end does their last reduces."""
        while self.schedules:
            schedule, _ = self.schedules.popitem()
            schedule.join_backward()


_backward_ends: weakref.WeakValueDictionary[int, _BackwardEnd] = weakref.WeakValueDictionary()
