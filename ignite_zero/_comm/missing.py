"""Finding out which ranks are missing, through the process group's store, once a wait has failed."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from concurrent import futures

import torch.distributed as dist

from ignite_zero._comm.threads import in_background

_MOST_NAMED_RANKS = 16
LIKELY_CURE = (
    "Look in that log for an error or for long work, or for a wait that ignite_zero cannot see: on a file, a queue, "
    "new_group() or an asynchronous send. Put a dist.barrier() before such a wait, so that the rank serves first."
)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return text such as "rank 1" or "ranks 0, 2". A long list is cut short."""
    numbers = [str(rank) for rank in ranks]
    noun = "ranks" if len(numbers) > 1 else "rank"
    text = f"{noun} {', '.join(numbers[:_MOST_NAMED_RANKS])}"
    if len(numbers) > _MOST_NAMED_RANKS:
        text += f" and {len(numbers) - _MOST_NAMED_RANKS} more"
    return text


def by_value(values: Mapping[int, str], preposition: str) -> str:
    """Return text that groups the ranks by their values, such as "ranks 0, 2 at step(); rank 1 at destroy()"."""
    ranks_by_value: dict[str, list[int]] = {}
    for rank, value in values.items():
        ranks_by_value.setdefault(value, []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} {preposition} {value}" for value, ranks in ranks_by_value.items())


def missing_message(ranks: list[int], label: str, timeout: float) -> str:
    return f"Missing at {label}: {name_ranks(ranks)} died, or did not come within timeout={timeout:g} s. {LIKELY_CURE}"


def find_present(store: dist.Store, rank: int, size: int, label: str, seconds: float) -> dict[int, str]:
    """Enter this rank in the store, and return all that do so within ``seconds``, each with what it was waiting for.

    The result is empty if the store is out of reach. A thread asks, because the store may then block for minutes.
    """
    present: dict[int, str] = {}
    deadline = time.monotonic() + seconds

    def ask() -> None:
        with contextlib.suppress(RuntimeError):
            store.set(str(rank), label)
            store.set("anyone", "")  # the key that ``Connection.has_failed`` looks for
            while len(present) < size and time.monotonic() < deadline:
                for peer in range(size):
                    if peer not in present and store.check([str(peer)]):
                        present[peer] = store.get(str(peer)).decode()
                time.sleep(0.01)

    futures.wait([in_background(ask)], seconds + 0.05)
    return dict(present)
