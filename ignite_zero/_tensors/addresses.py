"""Giving a sharded weight an address, for a kernel that takes a pointer, such as a fused loss with ``lm_head.weight``.

The weight stays gathered for as long as the code that asked can use the address: to the end of the innermost call, or
of the running node of backward. A custom function outside any call gets a copy, until the model next runs or changes.
"""

import contextlib
import threading
from typing import Any

from torch import Tensor

from ignite_zero import _torch
from ignite_zero._sharding.schedule import this_thread


class _Scope:
    """The flat weights that keep their address until ``close``."""

    def __init__(self) -> None:
        self.flats: dict[object, Tensor] = {}
        self._uses = contextlib.ExitStack()

    def hold(self, source: Any) -> Tensor:
        if source not in self.flats:
            self.flats[source] = self._uses.enter_context(source.whole(write=False))
        return self.flats[source]

    def close(self, *_: object) -> None:
        self.flats.clear()
        self._uses.close()

    __del__ = close  # after a backward that has failed


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.by_depth: dict[int, _Scope] = {}  # by the number of calls that are open
        self.outside = _Scope()  # for custom functions outside any call


scopes = _Scopes()


def values_with_address(source: Any) -> Tensor | None:
    """Return the flat values of a weight's handle, or ``None`` where nothing would say how long to keep them."""
    if this_thread.open_calls:
        return scopes.by_depth.setdefault(this_thread.open_calls, _Scope()).hold(source)
    node = _torch.running_node()
    if node is not None:
        notes: Any = node.metadata
        if "ignite_zero" not in notes:
            notes["ignite_zero"] = _Scope()
            node.register_hook(notes["ignite_zero"].close)
        return notes["ignite_zero"].hold(source)
    if not _torch.in_custom_forward():
        return None
    outside = scopes.outside
    key = id(source.member), type(source)  # the handle itself would keep the model alive
    if key not in outside.flats:
        with source.whole(write=False) as flat:
            outside.flats[key] = flat.clone()
        source.sharded.user_tensors.defer(outside.close)
    return outside.flats[key]


def release(depth: int) -> None:
    """End the addresses that were given out in the call at ``depth``."""
    scope = scopes.by_depth.pop(depth, None)
    if scope is not None:
        scope.close()
