"""The state that a thread's operators run under: modes, autocast, the compiler, the profiler and the stream."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ignite_zero._torch.support import Hook, looking_up

with looking_up():
    DispatchMode: Any = torch.utils._python_dispatch.TorchDispatchMode
    count_dispatch_modes = torch._C._len_torch_dispatch_stack
    function_modes = torch.overrides._get_current_function_mode_stack
    set_grad_enabled = torch._C._set_grad_enabled
    in_functional_transform = torch._C._are_functorch_transforms_active
    is_tracing = torch._C._is_tracing
    is_profiling = torch._C._autograd._profiler_enabled
    _without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
    _NoFunctionModes = torch._C.DisableTorchFunction
    _NoAutocast = torch._C._DisableAutocast
    _any_autocast = torch._C._is_any_autocast_enabled

F = TypeVar("F", bound=Hook)

current_stream: Callable[[int], torch.Stream] = getattr(
    torch._C, "_accelerator_getStream", torch.accelerator.current_stream
)
"""Return the current stream of the device with this index. A step asks often, so this runs no Python if it can."""


class internal_ops:
    """A context that hides the library's tensor work from autograd, autocast, inference mode and the user's modes.

    It is entered for every weight in a step, where a generator would cost twice as much.
    """

    __slots__ = ("_had_grad", "_guards")

    def __enter__(self) -> None:
        self._guards: list[contextlib.AbstractContextManager[object]] = []
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
        if count_dispatch_modes():
            self._enter(_without_dispatch_modes())
        no_function_modes = _NoFunctionModes()
        no_function_modes.__enter__()
        self._guards.append(no_function_modes)
        if _any_autocast():
            self._enter(_NoAutocast())
        self._had_grad = torch.is_grad_enabled()
        set_grad_enabled(False)

    def _enter(self, guard: contextlib.AbstractContextManager[object]) -> None:
        guard.__enter__()
        self._guards.append(guard)

    def __exit__(self, *_: object) -> None:
        set_grad_enabled(self._had_grad)
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


def never_compiled(function: F) -> F:
    """Do what ``torch.compiler.disable`` does, without the cost of a wrapper, to a function that only torch calls."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)
    return function


def profiled(name: str, subject: str | None = None) -> contextlib.AbstractContextManager[object]:
    """Return a range for ``torch.profiler`` traces, around a second one that also names its ``subject``.

    Ranges are not free, so there are none while nothing records.
    """
    if not is_profiling():
        return memoryview(b"")  # the cheapest context that does nothing
    return _ranges([name, f"{name} {subject}"] if subject else [name])


@contextlib.contextmanager
def _ranges(names: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(torch.profiler.record_function(name))
        yield
