"""What the chunks of one sharded model have in common, and its side of the meeting.

Note [Who owns what]: parameters hold their chunks, and chunks hold this. Every reference the other way is weak. So
dropping a model returns its memory at once, without the cyclic collector and without any communication.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn

from ignite_zero import _torch
from ignite_zero._chunks.actions import Action, unpack_float, unpack_gather
from ignite_zero._chunks.chunk import Chunk
from ignite_zero._chunks.collect import collect
from ignite_zero._chunks.gathering import Gatherer
from ignite_zero._chunks.gradients import Gradients
from ignite_zero._chunks.reducing import Reducer
from ignite_zero._config import ZeroConfig
from ignite_zero._memory.account import Account
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._transfer.ballot import Ballot, Phase, digest
from ignite_zero._transfer.team import Team
from ignite_zero._transfer.transport import Job, Transport

WEIGHTS_DIFFER = (
    "was edited on some ranks only, or in different ways. Make the same edit on every rank, or make it on rank 0 "
    "inside `with gathered(model, write=True)`. To read weights on one rank while they change, use ZeroStatsHandler."
)
GRADIENTS_DIFFER = (
    "was cleared or edited on some ranks only, or in different ways. Clear, edit and read gradients on every rank. "
    "To log them from one rank, use ZeroStatsHandler."
)
_tag = functools.lru_cache(maxsize=1 << 16)(lambda *what: 2 + digest(*what) % (1 << 30))


class Owner:
    def __init__(
        self, config: ZeroConfig, team: Team, device: torch.device, transport: Transport, number: int | None = None
    ) -> None:
        self.config, self.team, self.device, self.transport = config, team, device, transport
        self.timeout = config.timeout
        self.primary = team.rank < transport.size  # of the groups that replicate each other, the first
        self.account = Account(config, device, team.neighbours)
        self.gatherer = Gatherer(config.max_live_parameters if config.stage == 3 else None)
        self.reducer = Reducer()
        self.chunks: weakref.WeakValueDictionary[int, Chunk] = weakref.WeakValueDictionary()
        self.next_index = 0
        self.chunk_size = 0
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.history = 0  # a digest of the transfers that ran without a meeting
        self.joined = 0
        self.backwards = 0  # rises whenever a backward brings this rank a gradient
        self.alive = True
        self.trained = False  # whether it has ever had an optimizer
        self.consolidated = False  # whether any member holds a whole copy
        self.snapshots: list[tuple[str, torch.Tensor]] = []  # watch the copies that state_dict() has handed out
        self.number = team.register(self, number)
        self._copies = 0

    def add(self, chunk: Chunk) -> None:
        self.chunks[chunk.index] = chunk
        self.next_index = max(self.next_index, chunk.index + 1)
        if not (chunk.resident or self.config.lockstep):  # in lockstep, only the cap may evict: it acts alike on all
            self.account.admit(chunk)

    def all_chunks(self) -> list[Chunk]:
        return [chunk for _, chunk in sorted(self.chunks.items())]

    def job(self, verb: str, subject: Chunk | Gradients) -> Job:
        scratch = functools.partial(self.account.lease, DEVICE, "buffers")
        return Job(f"the {verb} of {subject.name}", _tag(verb, self.number, subject.index), scratch)

    def check_alive(self) -> None:
        if not self.alive:
            raise RuntimeError(
                "This tensor, or the graph that it is in, dates from before destroy() or unshard(). "
                "Take it from the model again, or clone() it beforehand."
            )

    def check_snapshots(self) -> None:
        snapshots, self.snapshots = self.snapshots, []
        for name, watch in snapshots:
            if _torch.version(watch):
                raise RuntimeError(
                    f"{name!r} was changed in place in a state_dict(), which for a sharded model is a copy, so the "
                    "model has not changed. Pass the dict to load_state_dict(), or edit the parameter itself."
                )

    # Asking

    @property
    def in_lockstep(self) -> bool:
        return self.config.lockstep and not self.joined

    def ask(self, ballot: Ballot, label: str) -> Any:
        if self.team.size > 1 and not (self.in_lockstep and ballot.phase in (Phase.FORWARD, Phase.BACKWARD)):
            with self.account.waiting():
                return self.team.ask(ballot, label, self.timeout)
        self.history = hash((self.history, ballot)) if self.team.size > 1 else 0
        with _torch.plumbing(), self.team.in_step():
            return self.serve(ballot, mine=True)

    def fence(self, phase: Phase, label: str) -> None:
        self.team.agreed = None
        if self.team.size > 1 and not self.in_lockstep:
            with self.account.waiting():
                self.team.ask(Ballot(phase), label, self.timeout)

    # Serving

    def _subjects(self, request: Ballot) -> tuple[list[Chunk], list[Chunk]]:
        """The chunks whose weights a request reads, and those whose gradients it uses."""
        if request.action == Action.GATHER:
            chunk, reduce = unpack_gather(request.argument)
            return [self.chunks[chunk]], [] if reduce is None else [self.chunks[reduce]]
        if request.action == Action.MASTER:
            return [self.chunks[request.place]], []
        if request.action in (Action.REDUCE, Action.GRADIENT):
            return [], [self.chunks[request.argument if request.action == Action.REDUCE else request.place]]
        return [], self.all_chunks()

    def stamp(self, request: Ballot) -> int:
        weights, gradients = self._subjects(request)
        return hash((*(chunk.stamp() for chunk in weights), *(chunk.gradients.stamp() for chunk in gradients))) >> 1

    def conflict(self, request: Ballot) -> str:
        weights, gradients = self._subjects(request)
        reasons = [f"A weight among {chunk.name} {WEIGHTS_DIFFER}" for chunk in weights]
        if gradients:
            reasons.append(f"A gradient{f' among {gradients[0].name}' * (len(gradients) == 1)} {GRADIENTS_DIFFER}")
        return " Or: ".join(reasons)

    def serve(self, verdict: Ballot, mine: bool) -> Any:
        weights, gradients = self._subjects(verdict)
        if verdict.action in (Action.GATHER, Action.REDUCE):
            for chunk in weights:
                self.gatherer.serve(chunk, verdict, mine)
            for chunk in gradients:
                self.reducer.reduce(chunk, verdict.bits, contribute=mine)
            return None
        if verdict.action == Action.MASTER:
            part = weights[0].part(weights[0].members[verdict.argument])
            return collect(self.team, [part], mine, "state_dict()", self.timeout)[0]
        result = None
        if verdict.action == Action.NORMS:
            self.reducer.compute_norms(self, unpack_float(verdict.argument))
        else:
            self.reducer.reduce_deferred(self)
        if verdict.action == Action.GRADIENT:
            part = gradients[0].gradients.part(verdict.argument)
            result = collect(self.team, [part], mine, "a read of a gradient", self.timeout)[0]
        return result, verdict.unanimous

    def __deepcopy__(self, memo: dict[int, Any]) -> Owner:
        """Numbered after its original, so that a copy made on one rank alone confuses no other model."""
        self._copies += 1
        twin = Owner(self.config, self.team, self.device, self.transport, digest(self.number, self._copies))
        twin.chunk_size, twin.next_index = self.chunk_size, self.next_index
        twin.gatherer.cap, twin.account.reserve = self.gatherer.cap, dict(self.account.reserve)
        return twin


def owners_of(module: nn.Module) -> list[Owner]:
    slots = (vars(parameter).get("_zero") for parameter in module.parameters())
    return list(dict.fromkeys(slot.chunk.owner for slot in slots if hasattr(slot, "chunk")))  # type: ignore[union-attr]
