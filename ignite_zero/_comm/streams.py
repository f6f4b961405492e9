"""Transfers in flight, and the device's streams.

Note [One stream for the library]: its buffers are allocated, filled and freed in the order of one stream, the *compute
stream*. Where the user's code runs on other streams, the compute stream waits for all of them before the library acts,
and they wait for it afterwards. Side streams only take work that is waited for before its memory is used again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

import torch
from torch import Tensor


class Transfer:
    """Work in flight. ``finish`` holds whatever the work needs until then, and runs once."""

    def __init__(self, finish: Callable[[], object] | None = None) -> None:
        self._finish = finish

    def wait(self, on_host: bool = False) -> None:
        """After this the current stream may use the result; with ``on_host``, so may the CPU."""
        finish, self._finish = self._finish, None
        if finish:
            finish()


class _Queued(Transfer):
    """All that is queued on the current stream when this is made."""

    def __init__(self, runtime: ModuleType, device: torch.device) -> None:
        self._runtime, self._device, self.event = runtime, device, runtime.Event()
        self.event.record(runtime.current_stream(device))

    def wait(self, on_host: bool = False) -> None:
        if on_host:
            self.event.synchronize()
        else:
            self._runtime.current_stream(self._device).wait_event(self.event)


class Streams:
    """A device's compute stream, and side streams for uploads, downloads and reduces, so that all four overlap.

    As a context, it makes the compute stream the current one: see Note [One stream for the library].

    Attributes:
        real: whether the device has streams. Otherwise all work is done when it is asked for.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runtime: ModuleType = torch.get_device_module("cpu" if device.type == "meta" else device)
        self.real = device.type not in ("cpu", "meta") and hasattr(self._runtime, "Stream")
        self._compute = self._runtime.current_stream(device) if self.real else None
        self._sides: dict[str, torch.Stream] = {}
        self._users: list[torch.Stream] = []  # other streams that the model has run on in this step
        self._entered: list[torch.Stream | None] = []

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> Streams:
        return Streams(device)

    def __enter__(self) -> None:
        if self._compute is None:
            return
        current = None if self._entered else self._runtime.current_stream(self._device)
        if current is not None and current != self._compute and current not in self._users:
            self._users.append(current)
        if current is not None and self._users:
            for stream in self._users:
                self._compute.wait_stream(stream)
            self._runtime.set_stream(self._compute)
        self._entered.append(current if self._users else None)

    def __exit__(self, *_: object) -> None:
        if self._compute is not None and (current := self._entered.pop()) is not None:
            for stream in (current, *self._users):
                stream.wait_stream(self._compute)
            self._runtime.set_stream(current)

    def end_step(self) -> None:
        """Forget the user's streams, since code that makes new ones in every step would add to them for ever."""
        while self._users and self._compute is not None:
            self._users.pop().wait_stream(self._compute)

    @contextlib.contextmanager
    def aside(self, name: str = "reduce") -> Iterator[None]:
        """Context in which work goes to a side stream, after all that is queued on the current one."""
        if not self.real:
            yield
            return
        if name not in self._sides:
            self._sides[name] = self._runtime.Stream(self._device, priority=-1)
        self._sides[name].wait_stream(self._runtime.current_stream(self._device))
        with self._runtime.stream(self._sides[name]):
            yield

    def start(self, work: Callable[[], object]) -> Transfer:
        """Queue ``work`` on a side stream. Without streams it is left until it is waited for."""
        if not self.real:
            return Transfer(work)
        with self.aside():
            work()
            return _Queued(self._runtime, self._device)

    def copy(self, target: Tensor, source: Tensor, after: Iterable[Transfer] = ()) -> Transfer:
        """Copy between host and device. Both tensors must be left alone until it is waited for.

        Args:
            after: transfers to follow. For those on side streams, neither the host nor the compute stream waits.
        """
        queued = []
        for earlier in after:  # any other kind can be waited for only once, which must be on the compute stream
            queued.append(earlier) if isinstance(earlier, _Queued) else earlier.wait()
        with self.aside("upload" if source.is_cpu else "download"):
            for earlier in queued:
                earlier.wait()
            target.copy_(source, non_blocking=True)
            return _Queued(self._runtime, self._device)
