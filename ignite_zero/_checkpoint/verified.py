"""Opening a checkpoint on all ranks, and verifying it around a load.

``group`` is ``None`` where no object is sharded, and a rank may then load alone.

Note [One download]: a checkpoint is verified before it changes anything. For a large one on an object store, that takes
two downloads, or the memory for all of it. ``resume`` has an older checkpoint to fall back on, or else raises, so it
verifies the bytes while it loads them.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ignite_zero._checkpoint import expected_reads
from ignite_zero._checkpoint.formats.common import DamagedCheckpoint, OpenCheckpoint
from ignite_zero._checkpoint.formats.reader import open_checkpoint, prefetch_share
from ignite_zero._checkpoint.own_state import Match
from ignite_zero._comm.group import RankGroup
from ignite_zero._comm.missing import name_ranks
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._storage import downloads, storage_at
from ignite_zero._storage.url import Location

T = TypeVar("T")
LOADING = "the loading of a checkpoint"
_SMALL_SHARE = 1 << 20  # Up to this many bytes a rank, a load gains no time by starting before the verification ends.
_COMPARED_CHECKSUMS = 16  # between the ranks, to tell that they have opened the same checkpoint


class PartlyLoaded(DamagedCheckpoint):
    """The damage was found after the objects had been changed."""


def _rank_and_size(group: RankGroup | None) -> tuple[int, int]:
    return (group.rank, group.size) if group else (0, 1)


def on_every_rank(group: RankGroup | None, work: Callable[[], T]) -> list[T]:
    """Run work that does not communicate. Return every rank's result, or raise one rank's error on all."""
    return [work()] if group is None else group.run_local(LOADING, work)


@contextlib.contextmanager
def opening(path: Location, group: RankGroup | None, pools: Sequence[MemoryPool]) -> Iterator[OpenCheckpoint]:
    """Yield the checkpoint, which is not verified yet. Raise at the end if it was replaced in the meantime."""
    path = downloads.cached(path.expanduser())
    found_by_rank = on_every_rank(group, lambda: storage_at(path).locate().exists())
    if group and any(found_by_rank) and not all(found_by_rank):
        missing = name_ranks([rank for rank, found in zip(group.ranks, found_by_rank) if not found])
        raise FileNotFoundError(
            f"The ranks do not share a folder: {missing} cannot see {path}. Every rank reads its own part, so put the "
            "checkpoint on a shared file system, or copy it to every host."
        )
    before = storage_at(path).identity()

    def check_unchanged() -> None:
        if storage_at(path).identity() not in (before, None):
            raise OSError(f"{path} was replaced while it was being loaded, as by a job that is saving. Load it again.")

    try:
        yield _open_the_same(path, group, pools)
    except DamagedCheckpoint:
        on_every_rank(group, check_unchanged)
        raise
    on_every_rank(group, check_unchanged)


def _open_the_same(path: Location, group: RankGroup | None, pools: Sequence[MemoryPool]) -> OpenCheckpoint:
    """Open the checkpoint on every rank, and raise unless all have found the same one."""
    rank, size = _rank_and_size(group)
    opened = None

    def open_and_identify() -> object:
        nonlocal opened
        prefetch_share(path, rank, size, lambda share: expected_reads.window_for(share, pools))
        opened = open_checkpoint(path)
        return opened.extras.get("serial"), [checksum.crc for checksum in opened.checksums[:_COMPARED_CHECKSUMS]]

    identities = on_every_rank(group, open_and_identify)
    if any(identity != identities[0] for identity in identities):
        raise ValueError(f"The ranks see different checkpoints at {path}. Give all of them the same one.")
    assert opened is not None
    return opened


@contextlib.contextmanager
def verifying(
    opened: OpenCheckpoint, matched: list[Match], group: RankGroup | None, pools: Sequence[MemoryPool], resuming: bool
) -> Iterator[None]:
    """Verify a checkpoint for the block, which loads ``matched``. Each rank takes a share. See Note [One download]."""
    rank, size = _rank_and_size(group)
    share = sum(checksum.length for checksum in opened.checksums) // size
    is_folder_on_store = opened.files is not None and opened.files.is_on_store
    verifies_first = not (resuming and is_folder_on_store and share > _SMALL_SHARE)

    def verify() -> None:
        if opened.checksums:
            on_every_rank(group, lambda: opened.verify(rank, size))

    with contextlib.ExitStack() as stack:
        if opened.files and is_folder_on_store:
            window = expected_reads.window_for(share, pools)
            stack.enter_context(opened.files.reading_ahead(expected_reads.needs_of(matched), rank, size, window))
        if verifies_first:
            verify()
        try:
            try:
                yield
            except Exception:
                if not verifies_first:
                    verify()  # Damage may be why the load has failed.
                raise
            if not verifies_first:
                verify()
        except DamagedCheckpoint as error:
            raise PartlyLoaded(str(error)) from None
