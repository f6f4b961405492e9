"""Finding out which ranks are missing, through the process group's store, once a wait has failed."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> futures.Future[T]:
    """Run a call that may never return. Unlike an executor's thread, this one does not hold up the process's exit."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    more = f" and {len(numbers) - 16} more" if len(numbers) > 16 else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers[:16])}{more}"


def by_value(values: Mapping[int, str], verb: str) -> str:
    """Such as "ranks 0, 2 at step(); rank 1 at destroy()"."""
    groups: dict[str, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} {verb} {value}" for value, ranks in groups.items())


LIKELY_CURE = (
    "Look in that log for an error or for long work, or for a wait that ignite_zero cannot see: on a file, a queue, "
    "new_group() or an asynchronous send. Put a dist.barrier() before such a wait, so that the rank serves first."
)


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
            store.set("anyone", "")
            while len(present) < size and time.monotonic() < deadline:
                for peer in range(size):
                    if peer not in present and store.check([str(peer)]):
                        present[peer] = store.get(str(peer)).decode()
                time.sleep(0.01)

    futures.wait([in_background(ask)], seconds + 0.05)
    return dict(present)
