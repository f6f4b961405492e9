"""Predicting what a rank will read of a checkpoint, so that it can be downloaded ahead of the load."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from ignite_zero._checkpoint.formats.common import Need
from ignite_zero._checkpoint.optimizer_forms import parameter_keys
from ignite_zero._checkpoint.own_state import Match
from ignite_zero._checkpoint.restore import key_translator
from ignite_zero._memory.pool import MemoryPool
from ignite_zero._memory.tiers import DISK, HOST
from ignite_zero._optim.optimizer import ZeroOptimizer
from ignite_zero._sharding.lazy import FileTensor
from ignite_zero._sharding.member import ParamLayout
from ignite_zero._tensors.handles import handle_of
from ignite_zero._tensors.parameters import WholeParameter
from ignite_zero._tree import StateDict, leaves

_WINDOW = 64 << 20  # bytes
_WINDOWS_PER_SHARE_FROM_DISK = 12


def window_for(share: int, pools: Sequence[MemoryPool]) -> int:
    """Return how many bytes a rank may download ahead, if its share of the checkpoint has ``share`` bytes."""
    window: float = _WINDOW
    if pools:
        room = pools[0].limit(HOST) - pools[0].used(HOST)
        window = min(window, room / 2)  # The driver holds a second copy of what is arriving.
    if any(pool.held[DISK, "total"] for pool in pools):  # That state is on disk for lack of memory.
        window = min(window, share / _WINDOWS_PER_SHARE_FROM_DISK)
    return int(window)


def needs_of(matched: list[Match]) -> Iterator[Need]:
    """Yield the saved tensors in the order of the load, each with the elements that this rank will read."""
    for _, live, saved in matched:
        if isinstance(live, nn.Module) and isinstance(saved, Mapping):
            yield from _needs_of_module(live, saved)
        elif isinstance(live, ZeroOptimizer) and isinstance(saved, Mapping) and "param_groups" in saved:
            yield from _needs_of_optimizer(live, saved)
        else:
            yield from _needs_in(saved, None)


def _needs_of_module(module: nn.Module, saved: StateDict) -> Iterator[Need]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    live_key = key_translator(module, saved)
    for key, value in saved.items():
        parameter = parameters.get(live_key(key))
        handle = None
        if parameter is not None and not isinstance(parameter, WholeParameter):
            handle = handle_of(parameter)
        yield from _needs_in(value, handle.member if handle else None)


def _needs_of_optimizer(optimizer: ZeroOptimizer, saved: StateDict) -> Iterator[Need]:
    state = optimizer._core.current()
    keys = parameter_keys(saved["param_groups"])
    key_of = {entry: key for key, (_, entry) in zip(keys, state.entries)}
    for bucket in state.buckets:
        for entry in bucket.entries:
            if entry.mine and entry in key_of:
                layout = entry.member if state.kind.in_pieces else None
                yield from _needs_in(saved["state"].get(key_of[entry]), layout)


def _needs_in(saved: object, layout: ParamLayout | None) -> Iterator[Need]:
    """Yield all of each tensor, or only this rank's piece of one that is sharded like the parameter with ``layout``."""
    for _, tensor in leaves(saved):
        if not isinstance(tensor, FileTensor):
            continue
        if layout is not None and _is_read_in_part(tensor, layout):
            yield tensor, layout.span
        else:
            yield tensor, range(tensor.numel())


def _is_read_in_part(tensor: Tensor, layout: ParamLayout) -> bool:
    """Return whether this rank's piece is one range of the saved tensor. That of a channels_last weight is not."""
    return tensor.shape == layout.shape and list(layout.order) == sorted(layout.order)
