"""When weights are gathered and released: the cap on live weights, and the prefetch."""

from __future__ import annotations

import gc
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any

from ignite_zero import _torch
from ignite_zero._chunks.actions import Action, pack_gather
from ignite_zero._chunks.chunk import Chunk, State
from ignite_zero._chunks.reducing import take_part
from ignite_zero._memory.policy import choose_victim
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._transfer.ballot import Ballot, Differs, Phase

if TYPE_CHECKING:
    from ignite_zero._chunks.owner import Owner

_LOOK_AHEAD = 3  # moments: one each for the way from disk, the upload and the gather


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[Any] = []


calls = _Calls()
"""The module calls that are open on this thread, outermost first."""


def too_small(cap: int, name: str, needed: int) -> ValueError:
    return ValueError(
        f"max_live_parameters={cap:,} is too small: {name} needs {needed:,} at once. Raise it, or lower chunk_size."
    )


class Gatherer:
    """A cap that the user has set is a limit. The default one gives way to a model that needs more."""

    def __init__(self, cap: int | None) -> None:
        self.cap, self.strict = cap or 0, cap is not None
        self.held: weakref.WeakValueDictionary[int, Chunk] = weakref.WeakValueDictionary()
        self.peak = 0
        self._last: tuple[int, Phase] | None = None
        self._fetching: set[int] = set()

    @property
    def live(self) -> int:
        return sum(chunk.numel for chunk in self.held.values())

    def pin(self, chunk: Chunk) -> None:
        """Have the chunk's weights in its full buffer until ``unpin``. To be called within ``plumbing``."""
        owner = chunk.owner
        owner.check_alive()
        phase = Phase.BACKWARD if _torch.backward_id() != -1 else Phase.FORWARD if calls.stack else Phase.READ
        chunk.pins += 1
        if chunk.resident or chunk.open_to_all:
            return
        try:
            if phase == Phase.BACKWARD:
                take_part(owner)
            # In lockstep the traces must stay equal, so what ranks do apart from each other is left out.
            traced = phase != Phase.READ and not (owner.config.lockstep and owner.joined)
            moment = traced and self._last != (chunk.index, phase)
            if moment:
                self._last = chunk.index, phase
                owner.account.trace.visit(chunk.index, phase == Phase.BACKWARD)
                owner.account.moment(f"{phase.name.lower()} {chunk.members[0].name}", advance=True)
            # Ranks meet even for cached weights. Otherwise one might sit in a collective of the user's, such as
            # SyncBatchNorm's, while another that has evicted them waits for its shard.
            if not chunk.present or owner.team.agreed != (owner.number, chunk.index, phase):
                self._meet(owner, chunk, phase)
            if moment:
                self._fetch_shards(owner)
            chunk.wait()
        except BaseException:
            self.unpin(chunk)
            raise

    def unpin(self, chunk: Chunk) -> None:
        chunk.pins -= 1
        if not chunk.pins and not chunk.present:
            chunk.release()
        if chunk.owner.config.lockstep and not calls.stack and _torch.backward_id() == -1:
            self.release_all(chunk.owner)  # a stray read must not leave the ranks' caches different

    def release_all(self, owner: Owner) -> None:
        for chunk in list(self.held.values()):
            if chunk.state is State.HOLD:
                chunk.release()
        while self._fetching:
            if (unused := owner.chunks.get(self._fetching.pop())) is not None:
                unused.weights.settle()
        self._last = None

    def serve(self, chunk: Chunk, verdict: Ballot, mine: bool) -> None:
        """Called on all ranks at once."""
        owner = chunk.owner
        if verdict.lacks & 1:
            chunk.gather(take=mine and not chunk.present, in_call=verdict.phase != Phase.READ)
        if not verdict.unanimous:
            if owner.config.lockstep:
                self.release_all(owner)
            return
        owner.team.agreed = owner.number, chunk.index, verdict.phase
        if verdict.lacks & 2 and not verdict.differs & Differs.AHEAD:
            ahead = owner.chunks[verdict.ahead]
            horizon = ahead.next_use()
            take = ahead.buffer is None and self._make_room(ahead.numel, horizon)
            ahead.gather(take and self._hold(ahead, None if owner.config.lockstep else horizon))

    def _meet(self, owner: Owner, chunk: Chunk, phase: Phase) -> None:
        if chunk.buffer is None:  # before the meeting, so that a refusal leaves no rank in the middle of a transfer
            self._insist_on_room(chunk)
            self._hold(chunk, None)
        reduce = owner.reducer.complete(other_than=chunk.index) if phase == Phase.BACKWARD else None
        ahead = self._choose_ahead(owner) if phase != Phase.READ and owner.transport.overlaps else -1
        ballot = Ballot(
            phase,
            -2 * chunk.index if phase == Phase.BACKWARD else chunk.index,
            owner.number,
            Action.GATHER,
            pack_gather(chunk.index, reduce),
            ahead=ahead,
            lacks=(not chunk.present) | (ahead >= 0) << 1,
            bits=0 if reduce is None else owner.chunks[reduce].gradients.unreduced,
        )
        owner.ask(ballot, f"the gather of {chunk.name}")

    def _choose_ahead(self, owner: Owner) -> int:
        """The next chunk that is not here, if it fits beside those that are needed before it."""
        for index in owner.account.trace.upcoming(_LOOK_AHEAD - 1):
            chunk = owner.chunks.get(index)
            if chunk is not None and chunk.buffer is None:
                horizon = chunk.next_use()
                staying = (each for each in self._counted() if each.state is State.COMPUTE or each.next_use() < horizon)
                return index if sum(each.numel for each in staying) + chunk.numel <= self.cap else -1
        return -1

    def _fetch_shards(self, owner: Owner) -> None:
        """Start offloaded shards on their way. A lone rank's shards are whole weights, so the cap counts them."""
        if not owner.config.offload_params:
            return
        coming = 0
        for distance, index in enumerate(owner.account.trace.upcoming(_LOOK_AHEAD)):
            chunk = owner.chunks.get(index)
            if chunk is not None and chunk.buffer is None:
                coming += chunk.numel
                if owner.transport.size == 1 and not self._make_room(coming, distance):
                    return
                chunk.weights.prefetch(DEVICE, distance)
                self._fetching.add(index)

    def _hold(self, chunk: Chunk, horizon: float | None) -> bool:
        if not chunk.reserve(horizon):
            return False
        self.held[chunk.index] = chunk
        self.peak = max(self.peak, self.live)
        return True

    def _counted(self) -> list[Chunk]:
        return [chunk for chunk in self.held.values() if not (chunk.exempt or (chunk.graphed and chunk.escaped))]

    def _make_room(self, numel: int, horizon: float = -1) -> bool:
        while sum(chunk.numel for chunk in self._counted()) + numel > self.cap:
            victim = choose_victim((chunk for chunk in self._counted() if chunk.state is State.HOLD), horizon)
            if victim is None:
                return False
            victim.release()
        return True

    def _insist_on_room(self, chunk: Chunk) -> None:
        if chunk.exempt or self._make_room(chunk.numel) or not self.strict:
            return
        gc.collect()
        time.sleep(0.05)  # a backend's thread may be about to let go of a finished transfer
        if not self._make_room(chunk.numel):
            kept = self._counted()
            name = f"{chunk.name}, beside {kept[0].name} which is still in use," if kept else chunk.name
            raise too_small(self.cap, name, chunk.numel + sum(each.numel for each in kept))
