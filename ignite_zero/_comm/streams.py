"""Transfers in flight, and copies between host and device on side streams."""

from collections.abc import Callable, Iterable
from types import ModuleType

import torch
from torch import Tensor


class Transfer:
    """Work in flight. ``finish`` holds whatever the work needs until then, and runs once."""

    def __init__(self, finish: Callable[[], object] | None = None) -> None:
        self._finish = finish

    def wait(self, on_host: bool = False) -> None:
        """After this the compute stream may use the result; with ``on_host``, so may the CPU."""
        finish, self._finish = self._finish, None
        if finish:
            finish()


class _Copy(Transfer):
    def __init__(self, runtime: ModuleType, device: torch.device, event: torch.Event) -> None:
        self._runtime, self._device, self.event = runtime, device, event

    def wait(self, on_host: bool = False) -> None:
        if on_host:
            self.event.synchronize()
        else:
            self._runtime.current_stream(self._device).wait_event(self.event)


class Copier:
    """One side stream for each direction, so that uploads, downloads and compute all overlap."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams: dict[bool, torch.Stream] = {}

    def copy(self, target: Tensor, source: Tensor, after: Iterable[Transfer] = ()) -> Transfer:
        """Starts after the compute that is queued so far. Both tensors must be left alone until it is waited for.

        Args:
            after: transfers to follow too. For the copies among them, neither the host nor the compute waits.
        """
        runtime = torch.get_device_module(self._device)
        upload = source.device.type == "cpu"
        if upload not in self._streams:
            self._streams[upload] = runtime.Stream(self._device) if self._device.type == "cuda" else runtime.Stream()
        stream, event = self._streams[upload], runtime.Event()
        for earlier in after:
            stream.wait_event(earlier.event) if isinstance(earlier, _Copy) else earlier.wait()
        stream.wait_stream(runtime.current_stream(self._device))
        with runtime.stream(stream):
            target.copy_(source, non_blocking=True)
            event.record(stream)
        return _Copy(runtime, self._device, event)
