"""How a parameter's ``.grad`` reaches its values, which are spread over the ranks."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._memory.tiers import DEVICE
from ignite_zero._sharding.chunk import Chunk
from ignite_zero._sharding.edits import checksum, merged
from ignite_zero._sharding.schedule import Schedule
from ignite_zero._tensors.handles import Handle, ParamHandle
from ignite_zero._tensors.proxy import ProxyTensor, aten, is_whole
from ignite_zero._torch import Args, Kwargs, Result

_IS_WHOLE = "_zero_is_whole"  # an attribute of each ``.grad``, which is quicker to test than ``is_whole``
NO_GRAPH = (
    "A sharded .grad keeps no graph, even after backward(create_graph=True). For a penalty on gradients, take them "
    "from torch.autograd.grad(loss, parameters, create_graph=True), which gives this rank's own."
)


class GradHandle(Handle):
    """One parameter's gradient, from one clearing to the next.

    Attributes:
        cleared: how often the gradient had been cleared when this handle was made.
    """

    __slots__ = ("cleared",)

    def __init__(self, weights: ParamHandle) -> None:
        self.sharded = weights.sharded
        self.chunk = weights.chunk
        self.index = weights.index
        self.member = weights.member
        self.cleared = weights.member.cleared

    def _identity(self) -> tuple[object, ...]:
        return self.chunk, self.index, self.cleared

    def _check(self) -> None:
        self.chunk.context.check_alive()
        if self.cleared != self.member.cleared:
            if self.cleared == self.member.had_graph and _torch.backward_id() != -1:
                raise RuntimeError(NO_GRAPH)
            raise RuntimeError(
                f"This gradient of {self.member.name!r} has been cleared since it was taken, and its memory is in "
                "use again. To keep a gradient, take p.grad.clone()."
            )

    @contextlib.contextmanager
    def whole(self, write: bool) -> Iterator[Tensor]:
        self._check()
        member = self.member
        with _torch.internal_ops():
            exact = member.flatten(self.sharded.schedule.read_gradient(self.chunk, self.index)).to(self.sharded.device)
            flat = exact.to(member.original_dtype)
        yield flat
        if write:
            with _torch.internal_ops(), self.edit(checksum(flat), overwrite=True) as piece:
                piece.copy_(merged(exact, flat)[member.span.start : member.span.stop])

    def has_piece(self) -> bool:
        self._check()
        self.sharded.schedule.sync_gradients()
        return True

    def piece(self) -> Tensor:
        assert self.chunk.gradients.shard is not None
        return self.chunk.gradients.shard.read(self.member.low, self.member.high)

    def edit(self, edit_digest: int, overwrite: bool) -> contextlib.AbstractContextManager[Tensor]:
        self.sharded.schedule.reducer.before_change()
        return self.chunk.gradients.edit(self.index, edit_digest, read=not overwrite)

    def shortcut(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Answer the operators that torch's clipping and its ``GradScaler`` run on gradients, from the pieces."""
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            _unscale(*args)
            return None
        if func is aten.linalg_vector_norm.default:
            norms = _norms([args[0]], args[1:], kwargs)
            return norms[0] if isinstance(norms, list) else NotImplemented
        return NotImplemented

    def shortcut_for_list(self, func: _torch.Operator, args: Args, kwargs: Kwargs) -> Result:
        """Answer the two ``foreach`` operators of torch's clipping a chunk at a time."""
        if func is aten._foreach_norm.Scalar:
            return _norms(args[0], args[1:], kwargs)
        if func is aten._foreach_mul_.Tensor and type(args[1]) is Tensor and args[1].dim() == 0:
            handles = _of_whole_gradients(args[0])
            if handles and len({id(handle.member) for handle in handles}) == len(handles):
                _multiply(handles, args[1])
                return None
        return NotImplemented


def gradient_proxy(weights: ParamHandle) -> ProxyTensor:
    """Return a new ``.grad`` for a parameter."""
    if torch.is_inference_mode_enabled():  # the tensor is kept, and may be edited outside that mode
        with torch.inference_mode(False):
            return gradient_proxy(weights)
    member = weights.member
    device = weights.sharded.device
    gradient = _torch.without_storage(ProxyTensor, member.shape, member.strides, 0, member.original_dtype, device)
    gradient.__dict__.update({"_zero": GradHandle(weights), _IS_WHOLE: True})
    return gradient


def _of_whole_gradients(tensors: Sequence[Tensor]) -> list[GradHandle] | None:
    """Return the handles of tensors that each stand for all of a present gradient, or ``None`` if any does not."""
    handles = []
    for tensor in tensors:
        if type(tensor) is not ProxyTensor:
            return None
        handle = tensor.__dict__["_zero"]
        if _IS_WHOLE not in tensor.__dict__ and not (type(handle) is GradHandle and is_whole(tensor)):  # ``.detach()``
            return None
        if handle.cleared != handle.member.cleared or not handle.chunk.context.alive:
            return None
        handles.append(handle)
    return handles


def _norms(gradients: Sequence[Tensor], options: Args, kwargs: Kwargs) -> Result:
    """Return the list of the norms of whole gradients, or ``NotImplemented``. ``options`` start with the order."""
    order = float(options[0]) if options else 2.0
    has_other_options = any(map(bool, options[1:])) or kwargs.keys() - {"dtype"}  # such as ``dim`` or ``keepdim``
    handles = _of_whole_gradients(gradients)
    if has_other_options or not handles or not 0 < order <= math.inf:
        return NotImplemented
    dtype = kwargs.get("dtype")
    by_chunk: dict[tuple[Chunk, torch.dtype], Sequence[Tensor]] = {}  # the norms of a chunk's members
    norms = []
    for handle, gradient in zip(handles, gradients):
        key = (handle.chunk, dtype or gradient.dtype.to_real())
        if key not in by_chunk:
            column = handle.sharded.schedule.gradient_norms(order)[handle.chunk.index]
            by_chunk[key] = column.to(key[1], copy=True).unbind()
        norms.append(by_chunk[key][handle.index])
    return norms


def _multiply(handles: list[GradHandle], factor: Tensor) -> None:
    """Multiply whole gradients by a scalar tensor, a chunk at a time."""
    masks: dict[Chunk, int] = {}  # a bit for each member
    schedules: dict[Schedule, None] = {}
    for handle in handles:
        masks[handle.chunk] = masks.get(handle.chunk, 0) | (1 << handle.index)
        schedules[handle.sharded.schedule] = None
    for schedule in schedules:
        schedule.sync_gradients()
        schedule.reducer.before_change()
    edit_digest = checksum(factor) if factor.is_cpu else 1  # reading from the device would stall the host
    on_host = None
    for chunk, mask in masks.items():
        shard = chunk.gradients.shard
        if shard is not None and shard.home != DEVICE:
            on_host = factor.cpu() if on_host is None else on_host
            chunk.gradients.multiply(mask, on_host, edit_digest)
        else:
            chunk.gradients.multiply(mask, factor, edit_digest)


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Unscale this rank's pieces. An overflow in any is reported on all ranks, so that their scalers stay equal."""
    found: dict[torch.device, tuple[Tensor, Tensor]] = {}  # each device's own ``found_inf`` and ``inverse_scale``
    for gradient in gradients:
        source = gradient._zero if isinstance(gradient, ProxyTensor) and gradient._zero.has_piece() else None
        with source.edit(1, overwrite=False) if source else contextlib.nullcontext(gradient) as piece:
            if piece.device not in found:
                found[piece.device] = torch.zeros_like(found_inf, device=piece.device), inverse_scale.to(piece.device)
            _torch.unscale_and_check([piece], *found[piece.device])
    sharded = vars(gradients[0])["_zero"].sharded
    overflow = any(flag.item() for flag, _ in found.values())
    if sharded.group.vote("GradScaler.unscale_()", overflow):
        found_inf.fill_(1)
