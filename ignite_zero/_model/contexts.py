"""``gathered`` and ``join``."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model.handles import ParamHandle, handle_of, sharded_models_of
from ignite_zero._model.parameters import ShardedParameter, bind
from ignite_zero._sharding.collect import broadcast
from ignite_zero._sharding.model import ShardedModel


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Context in which ranks may call the model different numbers of times. Enter it on every rank.

    A rank that is done stays at the end of the block, and serves the others until they are too.

    Examples:
        >>> model = torch.nn.Linear(4, 4)
        >>> with join(model), torch.no_grad():
        ...     outputs = [model(batch) for batch in torch.ones(3, 4)]
    """
    sharded_models = sharded_models_of(model)
    with contextlib.ExitStack() as stack:
        for sharded in sharded_models:
            stack.enter_context(sharded.schedule.uneven_calls())
        yield
        _meet(sharded_models, "the end of join()")
    for sharded in sharded_models:
        sharded.schedule.release_weights()


def _meet(sharded_models: list[ShardedModel], label: str) -> None:
    for group in {sharded.group.coordinator: sharded.group for sharded in sharded_models}.values():
        group.vote(label)


@contextlib.contextmanager
def gathered(module: nn.Module, write: bool = False) -> Iterator[None]:
    """Context in which a module's weights are ordinary, whole tensors. Enter it on every rank.

    They do not count against ``max_live_parameters``, and calls inside it need not match between ranks.

    Args:
        module: a sharded model, or any part of one.
        write: keep rank 0's edits. Without it, an edit raises on leaving.

    Examples:
        >>> model = torch.nn.Linear(4, 4)
        >>> with gathered(model, write=True), torch.no_grad():
        ...     _ = model.weight.mul_(2)
    """
    sharded_models = sharded_models_of(module)
    members = {handle: parameter for parameter in module.parameters() if (handle := handle_of(parameter))}
    _meet(sharded_models, "the start of gathered()")
    with contextlib.ExitStack() as stack:
        for chunk, sharded in {handle.chunk: handle.sharded for handle in members}.items():
            chunk.notice_edits()
            stack.enter_context(sharded.schedule.held_by_all(chunk))
        for handle, parameter in members.items():
            if isinstance(parameter, ShardedParameter):
                bind(parameter, handle, whole=True)
                stack.callback(_shard_again, parameter, handle)
        yield
        if sharded_models:
            _keep_edits(sharded_models[0], {key: it for key, it in members.items() if handle_of(it) == key}, write)


def _shard_again(parameter: Tensor, handle: ParamHandle) -> None:
    if handle_of(parameter) == handle:  # unless it has been resized meanwhile
        bind(parameter, handle, whole=False)


def _keep_edits(sharded: ShardedModel, members: Mapping[ParamHandle, Tensor], write: bool) -> None:
    edited = [handle.member.name for handle, parameter in members.items() if handle.member.edits.edited(parameter)]
    anywhere = [name for each in sharded.group.share("the end of gathered()", edited) for name in each]
    with _torch.internal_ops():
        for handle in members:
            chunk, member = handle.chunk, handle.member
            # With write, all are sent: an edit through numpy leaves no trace. A resident weight that was edited
            # without it has no other copy to go back to, so the ranks at least stay equal.
            if write or (chunk.resident and member.name in anywhere):
                chunk.keep_edit(member, broadcast(handle.sharded.group, chunk.view_of(member)))
                member.edits.edited(members[handle])
    if anywhere and not write:
        raise RuntimeError(f"{anywhere[0]!r} was edited inside gathered(). To keep rank 0's edits, pass write=True.")
