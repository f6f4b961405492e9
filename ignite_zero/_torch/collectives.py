"""The private parts of torch through which the user's own collectives are seen before they start."""

import inspect
import sys
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ignite_zero._torch.distributed import OUR_GROUP
from ignite_zero._torch.modes import never_compiled
from ignite_zero._torch.support import looking_up

ANY_SOURCE = -1

with looking_up():
    _unbox = dist.ProcessGroup.unbox
    _AFTER_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    _META = torch._C.DispatchKey.Meta
    _destroy_library = torch.library.Library._destroy
    _shutdown = vars(dist.ProcessGroup)["shutdown"]


class UserCollective(NamedTuple):
    """A call of ``torch.distributed`` that is about to be made.

    Attributes:
        blocks: whether the caller waits for its end. Otherwise it gets a handle.
        peer: for a ``send`` or ``recv``, the other rank's number in the group, or ``ANY_SOURCE``.
        timeout: the call's own, in seconds.
    """

    name: str
    group: dist.ProcessGroup
    blocks: bool
    peer: int | None
    timeout: float | None


class ModuleCall:
    """One call of a module, which is the same object for as long as the call lasts."""

    def __init__(self, name: str) -> None:
        self.name = name


_COLLECTIVES = {
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "broadcast_": "broadcast",
    "gather_": "gather",
    "monitored_barrier_": "monitored_barrier",
    "recv_": "recv",
    "recv_any_source_": "recv",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "scatter_": "scatter",
    "send": "send",
}
"""The operators in ``torch.ops.c10d``, each with the name of its function in ``torch.distributed``."""
_BLOCKING_TRANSFERS = (inspect.unwrap(dist.send).__code__, inspect.unwrap(dist.recv).__code__)
_MODULE_CALL = (nn.Module.__call__.__code__,)


def is_librarys(group: dist.ProcessGroup) -> bool:
    """Return whether the library has made ``group``, and not the user."""
    return group.group_desc == OUR_GROUP


def intercept_collectives(
    before: Callable[[UserCollective], None], before_shutdown: Callable[[dist.ProcessGroup], None]
) -> Callable[[], None]:
    """Have functions called before each of the user's collectives, and before a process group is destroyed.

    Every collective is an operator, also the functional ones and those of C++ code. The kernels are registered under
    ``BackendSelect``, which every call passes on its way to the backend. Return a function that undoes it all.
    """
    library = torch.library.Library("c10d", "IMPL")
    for name in _COLLECTIVES:
        if hasattr(torch.ops.c10d, name):
            library.impl(name, _kernel(name, before), "BackendSelect", with_keyset=True)

    def announced_shutdown(group: dist.ProcessGroup) -> None:
        before_shutdown(group)
        _shutdown.__get__(group)()

    def undo() -> None:
        dist.ProcessGroup.shutdown = _shutdown  # type: ignore[method-assign]
        _destroy_library(library)

    dist.ProcessGroup.shutdown = announced_shutdown  # type: ignore[method-assign, assignment]
    return undo


def _kernel(name: str, before: Callable[[UserCollective], None]) -> Callable[..., Any]:
    """Return a kernel for the ``c10d`` operator ``name``, which calls ``before`` and then the backend."""
    operator = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in operator._schema.arguments]
    group_position = names.index("process_group")

    @never_compiled
    def kernel(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        group = _unbox(args[group_position])
        if not (group.group_desc == OUR_GROUP or keys.has(_META)):  # the compiler traces on the meta device
            given = dict(zip(names, args))  # without the last arguments, if they have their defaults
            peer = ANY_SOURCE if name == "recv_any_source_" else given.get("dst", given.get("src"))
            if peer is None:
                blocks = name == "monitored_barrier_" or not given.get("async_op", True)
            else:  # the operator is the same for ``send`` and for ``isend``, which ``send`` calls
                blocks = _outermost_frame(_BLOCKING_TRANSFERS) is not None
            milliseconds = given.get("timeout", -1)
            timeout = milliseconds / 1000 if milliseconds > 0 else None
            before(UserCollective(_COLLECTIVES[name], group, blocks, peer, timeout))
        return operator.redispatch(keys & _AFTER_BACKEND_SELECT, *args)

    return kernel


def _outermost_frame(functions: Container[CodeType]) -> FrameType | None:
    """Return the outermost call of one of ``functions`` on this thread's stack."""
    outermost = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code in functions:
            outermost = frame
        frame = frame.f_back
    return outermost


def outermost_module_call() -> ModuleCall | None:
    """Return the call of a module that this thread is in, if there is one. A model at stage 2 has no hooks to tell."""
    outermost = _outermost_frame(_MODULE_CALL)
    if outermost is None:
        return None
    variables = outermost.f_locals
    if "_zero_call" not in variables:
        variables["_zero_call"] = ModuleCall(type(variables["self"]).__name__)
    return variables["_zero_call"]
