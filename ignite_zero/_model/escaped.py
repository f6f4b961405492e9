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
from ignite_zero._sharding.model import ShardedModel
from ignite_zero._tensors.handles import ParamHandle
from ignite_zero._tensors.parameters import class_for
from ignite_zero._tensors.proxy import Geometry, ProxyTensor
from ignite_zero._tensors.search import keep_for_numpy, tensors_over


class _ToProxy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, handle: ParamHandle, geometry: Geometry) -> Tensor:
        return ProxyTensor.over(handle, tensor.dtype, tensor.device, geometry)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


def make_proxy(tensor: Tensor, found: tuple[ParamHandle, Geometry] | None = None) -> None:
    """Gathered weights that outlive the call become a proxy in place, with the same node in the graph."""
    if not isinstance(tensor, ProxyTensor) and (found := found or locate(tensor)):
        cls = type(tensor)
        with torch.inference_mode(False), torch.enable_grad():
            _torch.swap(tensor, _ToProxy.apply(tensor, *found))
        tensor.__dict__ = vars(tensor) | {"_zero": found[0]}
        if issubclass(cls, ParamAlias):
            tensor.__class__ = class_for(KeptAlias, cls)


def find_kept(chunks: Collection[ShardedChunk]) -> list[Tensor]:
    """The views of those full buffers, wherever user code has put them."""
    flats = {_torch.storage_id(chunk.flat): chunk.flat for chunk in chunks if chunk.flat is not None}
    found = [each for each in tensors_over(flats) if each is not flats[_torch.storage_id(each)] and locate(each)]
    # The library's own tensors are of the whole buffer, or of the allocation's bytes.
    return [each for each in found if not any(each is chunk.lease.allocation.raw for chunk in chunks if chunk.lease)]


def replace_kept(sharded: ShardedModel) -> None:
    """Before weights change: the views that no search of a call has found would be left with the old values."""
    chunks = [chunk for chunk in sharded.schedule.gatherer.held() if chunk.is_kept]
    for tensor in find_kept(chunks) if chunks else ():
        if _torch.version(tensor) and (found := locate(tensor)):
            with _torch.internal_ops():
                found[0].chunk.keep_edit(found[0].member, found[0].chunk.view_of(found[0].member))
        make_proxy(keep_for_numpy(tensor))


def replace_later(tensor: Tensor, handle: ParamHandle, geometry: Geometry) -> Callable[[], None]:
    """For a view from inside ``gathered()``: what makes it a proxy. Until then one rank can read it alone."""
    reference = weakref.ref(tensor)
    version = _torch.version(tensor)
    chunk = weakref.ref(handle.chunk)  # see Note [Who owns what]
    index = handle.index
    handle_class = type(handle)

    def replace() -> None:
        kept, owner = reference(), chunk()
        if kept is None or owner is None:
            return
        if _torch.version(kept) != version:
            raise RuntimeError(
                f"A view of {owner.members[index].name!r} from inside gathered() was changed after leaving it, so the "
                "model has not changed. Make the edit inside `with gathered(model, write=True)`, or on the parameter."
            )
        make_proxy(keep_for_numpy(kept), (handle_class(ShardedModel.of(owner), owner, index), geometry))

    return replace
