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
_PASSED_ON, _NEVER_SENT = 2**31 - 2, 2**31 - 1  # tags


class PeerLost(Exception):
    """Some peers died or did not answer. The connection turns this into the error that users see."""

    def __init__(self, peers: Iterable[int], certain: bool = False, otherwise: str = "") -> None:
        self.peers = sorted(peers)
        self.certain = certain  # otherwise these may only be waiting for somebody else
        self.otherwise = otherwise  # the message if no rank turns out to be missing


class Message(NamedTuple):
    peer: int
    work: dist.Work | None


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _wrap(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class _Pickler(pickle.Pickler):
    """torch pickles every tensor through ``torch.save``, which is slow for an optimizer's many step counts."""

    def reducer_override(self, value: object) -> tuple[Callable[[float], Tensor], tuple[float]]:
        if type(value) is Tensor and value.dim() == 0 and value.is_cpu and not value.requires_grad:
            return functools.partial(torch.tensor, dtype=value.dtype, device="cpu"), (value.item(),)
        return NotImplemented


def _dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def disconnect(gloo: torch._C._distributed_c10d.Backend) -> None:
    """Close every socket, so that all who wait on them find out at once, in this process and in others."""
    # gloo answers a timeout by closing every connection, even those that unfinished messages hold open. A peer that
    # is gone gives another error, which closes nothing, so all are tried.
    for peer in range(gloo.size()):
        with contextlib.suppress(RuntimeError):
            if peer != gloo.rank():
                never = gloo.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)  # type: ignore[attr-defined]
                never.wait(timedelta(milliseconds=1))


class Link:
    """A full mesh. It is not registered with ``torch.distributed``, so ranks outside it need not take part.

    Without a store it goes nowhere, and every peer seems to say what this rank says. That serves a lone rank
    and torch's fake process group.
    """

    def __init__(self, store: dist.Store | None, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.real = rank, size, store is not None
        self._expected: dict[int, tuple[bytearray, Message]] = {}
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
        """Send ``data`` that far down the ring of ranks, and return the ``length`` bytes that come from above."""
        inbox = bytearray(length if self.real else data)
        incoming = self.receive(_wrap(inbox), (self.rank + distance) % self.size)
        outgoing = self.send(_wrap(bytearray(data)), (self.rank - distance) % self.size)
        self.finish((incoming, outgoing), timeout)
        return bytes(inbox)

    def pass_on(self, data: bytes, distance: int, timeout: float) -> bytes:
        """A ``shift`` of the same length every time, whose next receive is posted at once.

        gloo sends only when it has heard that the peer is ready. So the rank that comes last, and holds up the others,
        finds the message waiting, and neither sleeps nor needs gloo's thread to be scheduled.
        """
        if not self.real:
            return data
        expected = self._expected.pop(distance, None)  # in one call, since another thread may close the link
        inbox, incoming = expected or self._expect(data, distance)
        outgoing = self.send(_wrap(bytearray(data)), (self.rank - distance) % self.size, _PASSED_ON)
        self.finish((incoming, outgoing), timeout)
        with contextlib.suppress(PeerLost):  # the peer may have finished its work, and gone
            self._expected[distance] = self._expect(data, distance)
        return bytes(inbox)

    def _expect(self, like: bytes, distance: int) -> tuple[bytearray, Message]:
        inbox = bytearray(like)
        return inbox, self.receive(_wrap(inbox), (self.rank + distance) % self.size, _PASSED_ON)

    def distances(self) -> list[int]:
        """After shifting by each of these, every rank has heard from every other: log2(size) rounds."""
        return [1 << power for power in range((self.size - 1).bit_length())]

    def gather_objects(self, mine: T, timeout: float) -> list[T]:
        if not self.real:
            return [mine] * self.size
        known = [mine]
        for distance in self.distances():
            data = _dumps(known[: self.size - distance])
            length = int.from_bytes(self.shift(len(data).to_bytes(8, "little"), distance, 8, timeout), "little")
            known += pickle.loads(self.shift(data, distance, length, timeout))
        return [known[(rank - self.rank) % self.size] for rank in range(self.size)]

    def close(self) -> None:
        """Have the ranks that wait for this one find out at once. Any thread may call it."""
        gloo, self._gloo = self._gloo, None
        if gloo is not None:
            disconnect(gloo)
        self._expected = {}

    def _post(self, verb: str, tensor: Tensor, peer: int, tag: int) -> Message:
        if not self.real:
            return Message(peer, None)
        if (gloo := self._gloo) is None:
            raise PeerLost([peer])
        try:
            return Message(peer, getattr(gloo, verb)([tensor], peer, tag))
        except RuntimeError as error:
            raise PeerLost([peer]) from error
