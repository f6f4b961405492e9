"""Transfers in flight, and the device's streams.

Note [One stream for the library]: all buffers are allocated, filled and freed in the order of one stream, the *compute
stream*. Where the user's code runs on other streams, the compute stream waits for all of them before the library acts,
and they wait for it afterwards. Side streams only take work that is waited for before its memory is used again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.accelerator import set_stream

from ignite_zero._torch import current_stream


class Transfer:
    """Work in flight.

    Args:
        finish: completes the work, and runs once, at the first ``wait``. Until then it keeps the work's memory alive.
    """

    def __init__(self, finish: Callable[[], object] | None = None) -> None:
        self._finish = finish

    def wait(self, on_host: bool = False) -> None:
        """Wait until the current stream may use the result, and with ``on_host`` until the CPU may too."""
        finish = self._finish
        self._finish = None
        if finish:
            finish()

    def holding(self, memory: object) -> Transfer:
        """Return this transfer as one that keeps ``memory`` alive until it has been waited for."""
        return Transfer(lambda memory=memory: self.wait())  # type: ignore[misc]


class _Queued(Transfer):
    """All the work that is queued on ``stream`` when this object is made. Any number of streams may wait for it."""

    def __init__(self, stream: torch.Stream) -> None:
        self._index = stream.device_index
        self.event = stream.record_event()

    def wait(self, on_host: bool = False) -> None:
        if on_host:
            self.event.synchronize()
        else:
            current_stream(self._index).wait_event(self.event)


class Streams:
    """A device's compute stream, and side streams for uploads, downloads and reduces, so that all four overlap.

    As a context, it makes the compute stream the current one: see Note [One stream for the library].

    Attributes:
        real: whether the device has streams. Otherwise all work is done when it is asked for.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._index = device.index or 0
        self.real = device.type not in ("cpu", "meta") and hasattr(torch.get_device_module(device), "Stream")
        self._compute = current_stream(self._index) if self.real else None
        self._sides: dict[str, torch.Stream] = {}
        self._users: list[torch.Stream] = []  # other streams that the model has run on in this step
        self._depth = 0
        self._left: torch.Stream | None = None  # the stream to go back to at the exit, if the model uses several

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> Streams:
        """Return the device's streams, which all models on the device share."""
        return Streams(device)

    def __enter__(self) -> None:
        if self._compute is None:
            return
        if not self._depth:
            current = current_stream(self._index)
            if current != self._compute and current not in self._users:
                self._users.append(current)
            if self._users:
                for stream in self._users:
                    self._compute.wait_stream(stream)
                set_stream(self._compute)
                self._left = current
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if self._compute is None:
            return
        self._depth -= 1
        if not self._depth and self._left is not None:
            for stream in self._users:
                stream.wait_stream(self._compute)
            set_stream(self._left)
            self._left = None

    def is_only_stream(self) -> bool:
        """Return whether the model has run on the compute stream alone in this step, and is on it now."""
        return not self._users and current_stream(self._index) == self._compute

    def end_step(self) -> None:
        """Forget the user's streams, since code that makes new ones in every step would add to them for ever."""
        while self._users and self._compute is not None:
            self._users.pop().wait_stream(self._compute)

    def aside(self, name: str = "reduce") -> contextlib.AbstractContextManager[object]:
        """Return a context in which work goes to a side stream, after all that is queued on the current stream."""
        if not self.real:
            return contextlib.nullcontext()
        if name not in self._sides:
            self._sides[name] = torch.Stream(self._device, priority=-1)
        self._sides[name].wait_stream(current_stream(self._index))
        return self._sides[name]

    def start(self, work: Callable[[], object]) -> Transfer:
        """Queue ``work`` on the stream for reduces. On a device without streams, ``work`` runs at the wait."""
        if not self.real:
            return Transfer(work)
        with self.aside():
            work()
        return _Queued(self._sides["reduce"])

    def copy(self, target: Tensor, source: Tensor, after: Iterable[Transfer] = ()) -> Transfer:
        """Start a copy between host and device. Both tensors must be left alone until the copy is waited for.

        Args:
            after: transfers to follow. For those on side streams, neither the host nor the compute stream waits.
        """
        queued = []
        for earlier in after:
            if isinstance(earlier, _Queued):
                queued.append(earlier)
            else:  # any other transfer can be waited for only once, which must be on the compute stream
                earlier.wait()
        name = "upload" if source.is_cpu else "download"
        with self.aside(name):
            for earlier in queued:
                earlier.wait()
            target.copy_(source, non_blocking=True)
        return _Queued(self._sides[name])
