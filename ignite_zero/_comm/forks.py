"""Objects that a forked process, such as a DataLoader's worker, must never free.

A fork has gloo's sockets without gloo's threads. To free a backend, gloo waits for those threads, so a garbage
collection in the fork would hang on any backend that the rank had dropped and not yet collected.
"""

import os
import weakref

_in_rank: weakref.WeakSet[object] = weakref.WeakSet()
_inherited: list[object] = []


def keep_in_forks(backend: object) -> None:
    """Keep ``backend`` alive for good in every process that is forked while it exists."""
    _in_rank.add(backend)


os.register_at_fork(after_in_child=lambda: _inherited.extend(_in_rank))
