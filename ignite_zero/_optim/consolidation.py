"""``consolidate_state_dict``: the whole state on one rank, from which the others can fetch it without any meeting."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._comm.holder import Holder
from ignite_zero._model.state import assemble
from ignite_zero._optim.outline import Outline
from ignite_zero._optim.sharded_state import ShardedState
from ignite_zero._sharding.member import Member
from ignite_zero._sharding.model import ShardedModel

_WeightKey = tuple[int, int, int]  # the indices of a model, of its chunk, and of the member
_LABEL = "state_dict(), after consolidate_state_dict()"


class Consolidation:
    """What one optimizer has collected, until its next step or load."""

    def __init__(self) -> None:
        self._state: dict[int, Outline] | None = None  # only on the chosen rank
        self._models: Sequence[ShardedModel] = ()
        self._fetch: Callable[[Hashable], Any] | None = None
        self._holder: Holder | None = None

    def collect(self, state: ShardedState, models: Sequence[ShardedModel], to: int, limit: int | str | None) -> None:
        """Called on every rank: collect the state, and the weights that are not whole, on the group's rank ``to``."""
        members: dict[_WeightKey, Member] = {}
        weights: dict[Member, Any] = {}
        for number, sharded in enumerate(models):
            for chunk in sharded.chunks.in_order():
                if chunk.has_whole_masters:
                    continue
                for index, member in enumerate(chunk.members):
                    members[number, chunk.index, index] = member
                    weights[member] = chunk.local_shard(member)
        shards = (state.local_shards(), weights)
        collected = assemble(state.group, shards, to, limit, watched=set(weights.values()))  # ``None`` on other ranks
        self._holder = Holder(state.group, to, functools.partial(_serve, weakref.ref(self)))
        self._fetch = functools.partial(self._holder.fetch, label=_LABEL)
        self._models = models
        for sharded in models:
            sharded.consolidated = True
        if collected is None:
            self._state = None
            for key, member in members.items():
                member.consolidated = functools.partial(self._fetch, key)
        else:
            self._state, whole_weights = collected
            for member in members.values():
                member.consolidated = whole_weights[member]

    def whole_state(self) -> dict[int, Outline] | None:
        """Return the collected state, from the chosen rank if this is another. ``None`` if it is no longer there."""
        if self._state is not None:
            return self._state
        if self._fetch is None:
            return None
        numbers = self._fetch(None)
        if numbers is None:
            return None
        fetched = {number: self._fetch(number) for number in numbers}
        return None if any(outline is None for outline in fetched.values()) else fetched

    def forget(self, models: Sequence[ShardedModel]) -> None:
        """Drop the collected state, and whatever weights any optimizer has collected of ``models``."""
        self._state = None
        self._fetch = None
        self._models = ()
        for sharded in models:
            if sharded.consolidated:
                sharded.consolidated = False
                for chunk in sharded.chunks.values():
                    for member in chunk.members:
                        member.consolidated = None

    def stop_serving(self) -> None:
        """Stop answering the other ranks. Call this only once all have met, so that none is still fetching."""
        self._holder = None

    def look_up(self, key: _WeightKey | int | None) -> object:
        """Return a weight, one parameter's state, or for ``None`` the numbers of the parameters that have state."""
        if self._state is None:
            return None
        if key is None:
            return list(self._state)
        if isinstance(key, int):
            return self._state[key]
        model, chunk, member = key
        weight = self._models[model].chunks[chunk].members[member].consolidated
        is_unedited = isinstance(weight, Tensor) and _torch.version(weight) == 0
        return weight if is_unedited else None


def _serve(reference: weakref.ref[Consolidation], key: _WeightKey | int | None) -> object:
    """Answer another rank's fetch, on the holder's thread."""
    consolidation = reference()
    if consolidation is None:
        return RuntimeError(
            "The rank that consolidate_state_dict() was given has dropped its optimizer, so it cannot serve this "
            "state_dict(). Call that on the one rank only, or leave consolidate_state_dict() out."
        )
    return consolidation.look_up(key)
