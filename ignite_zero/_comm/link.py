"""Point-to-point messages between the ranks' hosts, on a gloo connection that is the library's own."""

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_zero._comm.forks import keep_in_forks

T = TypeVar("T")

# Reserved tags of messages. The tags of the training step's transfers, from ``_sharding/context.py``, lie below these.
HOLDER_TAG = 2**31 - 3
_PASS_ON_TAG = 2**31 - 2
_NEVER_SENT_TAG = 2**31 - 1
_LENGTH_BYTES = 8


class PeerLost(Exception):
    """Some peers died or did not answer. The connection turns this into the error that users see.

    Attributes:
        certain: whether ``peers`` are known to be the cause. If not, they may only be waiting for another rank.
        otherwise: the message to show if no rank turns out to be missing.
    """

    def __init__(self, peers: Iterable[int], certain: bool = False, otherwise: str = "") -> None:
        self.peers = sorted(peers)
        self.certain = certain
        self.otherwise = otherwise


class Message(NamedTuple):
    """A send or a receive that has been started. On a link that is not real, it has no ``work``."""

    peer: int
    work: dist.Work | None


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class _ScalarPickler(pickle.Pickler):
    """Pickles a scalar tensor as a number. torch's way is slow for an optimizer's many step counts."""

    def reducer_override(self, value: object) -> tuple[Callable[[float], Tensor], tuple[float]]:
        if type(value) is Tensor and value.dim() == 0 and value.is_cpu and not value.requires_grad:
            return functools.partial(torch.tensor, dtype=value.dtype, device="cpu"), (value.item(),)
        return NotImplemented


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    _ScalarPickler(file).dump(value)
    return file.getvalue()


def disconnect(gloo: torch._C._distributed_c10d.Backend) -> None:
    """Close every socket, so that all who wait on them find out at once, in this process and in others."""
    # gloo has no call for this. But it answers a timeout by closing every connection, even those that unfinished
    # messages hold open. A peer that is gone gives another error, which closes nothing, so all peers are tried.
    for peer in range(gloo.size()):
        if peer == gloo.rank():
            continue
        with contextlib.suppress(RuntimeError):
            work = gloo.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT_TAG)  # type: ignore[attr-defined]
            work.wait(timedelta(milliseconds=1))


class Link:
    """Sockets between all pairs of ranks. ``torch.distributed`` does not know of them, so other ranks take no part.

    Attributes:
        real: false for a link without a store, which serves a lone rank and torch's fake process group. Such a link
            goes nowhere, and every peer seems to say what this rank says.
    """

    def __init__(self, store: dist.Store | None, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.real = store is not None
        self._posted_receives: dict[int, tuple[bytearray, Message]] = {}  # of ``pass_on``, by distance
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout)) if store else None
        if self._gloo is not None:
            keep_in_forks(self._gloo)

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Message:
        return self._post("send", tensor, peer, tag)

    def receive(self, tensor: Tensor, peer: int, tag: int = 0) -> Message:
        return self._post("recv", tensor, peer, tag)

    def finish(self, messages: Iterable[Message], timeout: float) -> None:
        """Wait for messages. Each may be waited for only once."""
        for peer, work in messages:
            try:
                if work is not None:
                    work.wait(timedelta(seconds=timeout))
            except RuntimeError as error:
                raise PeerLost([peer]) from error

    def shift(self, data: bytes, distance: int, length: int, timeout: float) -> bytes:
        """Send ``data`` to ``rank - distance``, and return the ``length`` bytes that come from ``rank + distance``."""
        inbox = bytearray(length) if self.real else bytearray(data)
        incoming = self.receive(as_tensor(inbox), (self.rank + distance) % self.size)
        outgoing = self.send(as_tensor(bytearray(data)), (self.rank - distance) % self.size)
        self.finish((incoming, outgoing), timeout)
        return bytes(inbox)

    def pass_on(self, data: bytes, distance: int, timeout: float) -> bytes:
        """Do a ``shift`` of data that has the same length every time, and post the next receive at once.

        gloo sends only when it has heard that the peer is ready. With the receive posted early, the rank that comes
        last finds its message waiting. It then neither sleeps nor needs gloo's thread to be scheduled.
        """
        if not self.real:
            return data
        posted = self._posted_receives.pop(distance, None)  # in one call, since another thread may close the link
        inbox, incoming = posted or self._post_receive(len(data), distance)
        outgoing = self.send(as_tensor(bytearray(data)), (self.rank - distance) % self.size, _PASS_ON_TAG)
        self.finish((incoming, outgoing), timeout)
        with contextlib.suppress(PeerLost):  # the peer may have finished its work, and gone
            self._posted_receives[distance] = self._post_receive(len(data), distance)
        return bytes(inbox)

    def _post_receive(self, length: int, distance: int) -> tuple[bytearray, Message]:
        inbox = bytearray(length)
        return inbox, self.receive(as_tensor(inbox), (self.rank + distance) % self.size, _PASS_ON_TAG)

    def distances(self) -> list[int]:
        """Return 1, 2, 4 and so on. After a shift by each of these, every rank has heard from every other."""
        return [1 << power for power in range((self.size - 1).bit_length())]

    def gather_objects(self, mine: T, timeout: float) -> list[T]:
        """Return every rank's object, in the order of the ranks."""
        if not self.real:
            return [mine] * self.size
        known = [mine]  # the objects of this rank and of the ranks after it; each round doubles the list
        for distance in self.distances():
            data = _dumps(known[: self.size - distance])
            header = self.shift(len(data).to_bytes(_LENGTH_BYTES, "little"), distance, _LENGTH_BYTES, timeout)
            received = self.shift(data, distance, int.from_bytes(header, "little"), timeout)
            known += pickle.loads(received)
        return [known[(rank - self.rank) % self.size] for rank in range(self.size)]

    def close(self) -> None:
        """Close the sockets, so that the ranks that wait for this one find out at once. Any thread may call this."""
        gloo = self._gloo
        self._gloo = None
        if gloo is not None:
            disconnect(gloo)
        self._posted_receives = {}

    def _post(self, method: str, tensor: Tensor, peer: int, tag: int) -> Message:
        if not self.real:
            return Message(peer, None)
        gloo = self._gloo  # read once, since another thread may close the link
        if gloo is None:
            raise PeerLost([peer])
        try:
            return Message(peer, getattr(gloo, method)([tensor], peer, tag))
        except RuntimeError as error:
            raise PeerLost([peer]) from error
