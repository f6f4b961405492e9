"""Views of gathered weights that user code keeps beyond a call or ``gathered``. They become proxies."""

import weakref
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ignite_zero import _torch
from ignite_zero._model.aliases import KeptAlias, ParamAlias
from ignite_zero._model.saved import locate
from ignite_zero._sharding.chunk_kinds import ShardedChunk
from ignite_zero._sharding.gatherer import Gatherer
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._tensors.geometry import Geometry
from ignite_zero._tensors.handles import ParamHandle
from ignite_zero._tensors.parameters import class_for
from ignite_zero._tensors.proxy import ProxyTensor
from ignite_zero._tensors.search import keep_for_numpy, tensors_over


class _ToProxy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, handle: ParamHandle, geometry: Geometry) -> Tensor:
        return ProxyTensor.over(handle, tensor.dtype, tensor.device, geometry)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


def make_proxy(tensor: Tensor, location: tuple[ParamHandle, Geometry] | None = None) -> None:
    """Turn a view of gathered weights into a proxy in place. It keeps its place in the graph.

    Args:
        location: the result of ``locate(tensor)``, if the caller has it.
    """
    if isinstance(tensor, ProxyTensor):
        return
    location = location or locate(tensor)
    if location is None:
        return
    handle, geometry = location
    cls = type(tensor)
    with torch.inference_mode(False), torch.enable_grad():
        _torch.swap(tensor, _ToProxy.apply(tensor, handle, geometry))
    tensor.__dict__ = vars(tensor) | {"_zero": handle}
    if issubclass(cls, ParamAlias):
        tensor.__class__ = class_for(KeptAlias, cls)


def find_kept(chunks: Collection[ShardedChunk]) -> list[Tensor]:
    """Return the views of the chunks' full buffers, wherever user code has put them."""
    if not chunks:  # the search is slow
        return []
    flats = {_torch.storage_id(chunk.flat): chunk.flat for chunk in chunks if chunk.flat is not None}
    # The library's own tensors are those of a whole buffer, and of its allocation's bytes.
    own = set(map(id, flats.values()))
    own.update(id(chunk.lease.allocation.raw) for chunk in chunks if chunk.lease)
    return [tensor for tensor in tensors_over(flats) if id(tensor) not in own and locate(tensor)]


def replace_kept_views(gatherer: Gatherer) -> None:
    """Make proxies of the views that the search at the end of a call has missed. Called before weights change."""
    for tensor in find_kept([chunk for chunk in gatherer.held() if chunk.is_kept]):
        location = locate(tensor) if _torch.version(tensor) else None
        if location is not None:  # the view may have been edited
            handle = location[0]
            with _torch.internal_ops():
                handle.chunk.keep_edit(handle.member, handle.chunk.view_of(handle.member))
        make_proxy(keep_for_numpy(tensor))


def replace_later(tensor: Tensor, handle: ParamHandle, geometry: Geometry) -> Callable[[], None]:
    """Return a function that makes a proxy of a view from inside ``gathered()``. Until then, one rank can read it."""
    reference = weakref.ref(tensor)
    version = _torch.version(tensor)
    chunk = weakref.ref(handle.chunk)  # see Note [Who owns what]
    index = handle.index
    handle_class = type(handle)

    def replace() -> None:
        kept = reference()
        owner = chunk()
        if kept is None or owner is None:
            return
        if _torch.version(kept) != version:
            raise RuntimeError(
                f"A view of {owner.members[index].name!r} from inside gathered() was changed after leaving it, so the "
                "model has not changed. Make the edit inside `with gathered(model, write=True)`, or on the parameter."
            )
        make_proxy(keep_for_numpy(kept), (handle_class(ShardedModel.of(owner), owner, index), geometry))

    return replace
