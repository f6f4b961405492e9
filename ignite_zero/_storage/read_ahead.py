"""Downloading what a rank is going to read from a folder on a store: once, ahead of time, and in bounded memory.

The ranges that will be read are merged into *blocks*, one request each. Blocks are fetched in the order of their first
use, as many at a time as fit the *window*, and each is dropped after its last use. A file that this rank has to verify
is fetched in full, and its checksum is computed from the same blocks. A wrong prediction costs time, and nothing else.
"""

import bisect
import collections
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ignite_zero._storage import crc
from ignite_zero._storage.url import Url

_LARGEST_BLOCK = 12 << 20  # It holds one of the usual objects of 8 MiB, with the headers in it.
_LARGEST_GAP = 1 << 20  # A request costs about as much as this many unwanted bytes.


class Range(NamedTuple):
    """Bytes of a file in the folder."""

    file: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class ReadAhead:
    """Serves reads from blocks that threads download. Use it from one thread, and ``close`` it.

    Args:
        reads: the ranges that ``read`` will be asked for, in order, and as often as it will.
        verified: the size of each file for which ``checksums`` is to give the CRC-32.
        window: how many bytes may be held at once. A single block may exceed it.
    """

    def __init__(self, folder: Url, reads: Sequence[Range], verified: Mapping[str, int], window: int) -> None:
        self._folder = folder
        self._verified = verified
        self._window = window
        whole_files = [Range(file, 0, size) for file, size in verified.items()]
        self._blocks = _blocks_by_file([*reads, *whole_files])
        self._uses: collections.Counter[Range] = collections.Counter()  # how many reads still need each block
        for wanted in reads:
            self._uses.update(self._blocks_of(wanted))
        self._waiting = collections.deque(self._uses)  # the blocks to download next, in order
        # The blocks that have arrived or are on their way, the least recently used first.
        self._held: collections.OrderedDict[Range, Future[bytes]] = collections.OrderedDict()
        self._held_bytes = 0
        self._crcs: dict[Range, int] = {}  # of the blocks of verified files that have arrived so far
        self._threads = ThreadPoolExecutor(folder.store.readers)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._held.clear()

    def read(self, wanted: Range) -> memoryview:
        """Return the bytes of a range."""
        pieces = []
        blocks = self._blocks_of(wanted) or [wanted]  # A range that was not predicted is a block of its own.
        for block in blocks:
            content = memoryview(self._wait_for(block))
            pieces.append(content[max(wanted.start - block.start, 0) : wanted.stop - block.start])
            self._uses[block] -= 1
            if self._uses[block] <= 0:
                self._drop(block)
        self._fill_window()
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    def checksums(self) -> dict[str, int]:
        """Return the CRC-32 of each verified file, after downloading what no read has needed so far."""
        blocks_by_file = {file: self._blocks.get(file, []) for file in self._verified}
        unchecked = []
        for blocks in blocks_by_file.values():
            unchecked += [block for block in blocks if block not in self._crcs]
        unread = [block for block, count in self._uses.items() if count > 0]

        # Blocks are kept for later reads only if everything fits the window. Otherwise they are downloaded again.
        all_fit = sum(block.size for block in {*unchecked, *unread}) <= self._window
        self._waiting = collections.deque(unchecked)
        if all_fit:
            self._waiting.extend(unread)
        else:
            for block in self._held.keys() - set(unchecked):
                self._drop(block)
        for block in unchecked:
            self._wait_for(block)
            if not all_fit or self._uses[block] <= 0:
                self._drop(block)
        self._waiting = collections.deque(unread)
        return {file: self._crc_of(blocks) for file, blocks in blocks_by_file.items()}

    def _crc_of(self, blocks: Iterable[Range]) -> int:
        whole = 0
        for block in blocks:
            whole = crc.shifted(whole, block.size) ^ self._crcs[block]
        return whole

    def _blocks_of(self, wanted: Range) -> list[Range]:
        """Return the blocks that hold a range, or none if they do not hold all of it."""
        blocks = self._blocks.get(wanted.file, [])
        first = bisect.bisect_right(blocks, wanted.start, key=lambda block: block.stop)
        last = bisect.bisect_left(blocks, wanted.stop, key=lambda block: block.start)
        found = blocks[first:last]
        covered = sum(min(block.stop, wanted.stop) - max(block.start, wanted.start) for block in found)
        return found if covered == wanted.size else []

    def _wait_for(self, block: Range) -> bytes:
        """Return a block's bytes. If its download has not started, make room and start it now."""
        if block not in self._held:
            while self._held and self._held_bytes + block.size > self._window:
                least_recently_used = next(iter(self._held))
                self._drop(least_recently_used)
            self._start(block)
        self._held.move_to_end(block)
        self._fill_window()
        return self._held[block].result()

    def _fill_window(self) -> None:
        """Start on the waiting blocks, in order, until the next one does not fit."""
        while self._waiting:
            block = self._waiting[0]
            is_needed = self._uses[block] > 0 or (block.file in self._verified and block not in self._crcs)
            if is_needed and block not in self._held:
                if self._held_bytes + block.size > self._window:
                    return
                self._start(block)
            self._waiting.popleft()

    def _start(self, block: Range) -> None:
        self._held[block] = self._threads.submit(self._download, block)
        self._held_bytes += block.size

    def _drop(self, block: Range) -> None:
        self._held.pop(block).cancel()
        self._held_bytes -= block.size

    def _download(self, block: Range) -> bytes:
        file = self._folder / block.file
        content = file.read_range(block.start, block.stop)
        if len(content) != block.size:
            raise OSError(f"{file} has changed while it was being read. Let only one job save under this name.")
        if block.file in self._verified:
            self._crcs[block] = zlib.crc32(content)
        return content


def _blocks_by_file(ranges: Iterable[Range]) -> dict[str, list[Range]]:
    """Merge ranges that lie close together, cut the results into blocks, and return each file's blocks in order."""
    merged: list[Range] = []
    for wanted in sorted(ranges):
        last = merged[-1] if merged else None
        if last and last.file == wanted.file and wanted.start <= last.stop + _LARGEST_GAP:
            merged[-1] = last._replace(stop=max(last.stop, wanted.stop))
        else:
            merged.append(wanted)
    blocks: dict[str, list[Range]] = {}
    for file, start, stop in merged:
        for edge in range(start, stop, _LARGEST_BLOCK):
            blocks.setdefault(file, []).append(Range(file, edge, min(edge + _LARGEST_BLOCK, stop)))
    return blocks
