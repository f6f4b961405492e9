"""Other tensors over a parameter's memory, such as an earlier ``p.data``. They follow it when it moves."""

import itertools
import weakref
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._tensors.parameters import ManagedParameter
from ignite_zero._tensors.proxy import Geometry, ProxyTensor, geometry_of
from ignite_zero._tensors.search import keep_for_numpy, tensors_over

Views = list[tuple[Tensor, Geometry]]


def _extent(tensor: Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    start = int(tensor.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(start * tensor.itemsize, (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one storage have a byte in common. Columns of one matrix have not."""
    one, other = _extent(first), _extent(second)
    if max(one.start, other.start) >= min(one.stop, other.stop):
        return False
    if len(one) == first.nbytes and len(other) == second.nbytes:
        return True
    start = min(one.start, other.start)
    marks = torch.zeros(max(one.stop, other.stop) - start, dtype=torch.bool, device="cpu")

    def bytes_of(tensor: Tensor) -> Tensor:
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), _extent(tensor).start - start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())


def geometry_in(tensor: Tensor, parameter: Tensor) -> Geometry | None:
    """Where ``tensor`` lies in a parameter, if it is a view of that with the same dtype."""
    if tensor.dtype != parameter.dtype or tensor.is_conj():
        return None
    if isinstance(tensor, ProxyTensor):
        return geometry_of(tensor) if tensor._zero == getattr(parameter, "_zero", None) else None
    if _torch.storage_id(tensor) != _torch.storage_id(parameter):
        return None
    inner, outer = _extent(tensor), _extent(parameter)
    if tensor.shape == parameter.shape and inner == outer and tensor.stride() == parameter.stride():
        return tensor.shape, tensor.stride() if len(outer) == parameter.nbytes else (), 0
    if inner and outer.start <= inner.start and inner.stop <= outer.stop and len(outer) == parameter.nbytes:
        return tensor.shape, tensor.stride(), tensor.storage_offset() - parameter.storage_offset()
    return None


def _by_storage(parameters: Mapping[str, Tensor]) -> dict[int, dict[str, Tensor]]:
    found: dict[int, dict[str, Tensor]] = {}
    for name, each in parameters.items():
        if each.numel() and not (each.is_meta or isinstance(each, ManagedParameter)):
            found.setdefault(_torch.storage_id(each), {})[name] = each
    return found


def _parted(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} are different Parameters in the same memory, and sharding would part them. To tie "
        "weights, assign the Parameter itself: b.weight = a.weight. For a transposed tie, use a.weight.t() in forward."
    )


def find_views(parameters: Mapping[str, Tensor], device: torch.device) -> dict[int, Views]:
    """By a parameter's id, the views of it. Raise for those that cannot follow it.

    One that is on its way to another device leaves its views behind, as it does in plain PyTorch.
    """
    storages = _by_storage(parameters)
    for sharing in storages.values():
        extents = sorted(((_extent(each), name) for name, each in sharing.items()), key=lambda pair: pair[0].start)
        for place, (extent, name) in enumerate(extents):
            for _, other in itertools.takewhile(lambda pair: pair[0].start < extent.stop, extents[place + 1 :]):  # noqa: B023
                if _overlap(sharing[name], sharing[other]):
                    raise _parted(repr(name), repr(other))
    own = Counter({storage: len(sharing) for storage, sharing in storages.items()})
    viewed = {
        storage
        for storage, (first, *_) in ((key, sharing.values()) for key, sharing in storages.items())
        if first.device == device and _torch.storage_users(first) >= _torch.SOLE_USER + own[storage]
    }
    found: dict[int, Views] = {}
    known = set(map(id, parameters.values()))
    for tensor in tensors_over(viewed) if viewed else ():
        for name, parameter in storages[_torch.storage_id(tensor)].items() if id(tensor) not in known else ():
            if not _overlap(tensor, parameter):
                continue
            if not isinstance(tensor, nn.Parameter) and (geometry := geometry_in(tensor, parameter)):
                found.setdefault(id(parameter), []).append((keep_for_numpy(tensor), geometry))
            elif parameter.requires_grad:
                raise ValueError(
                    f"{name!r} shares its memory with a {type(tensor).__name__} of shape {tuple(tensor.shape)}, which "
                    "would keep today's values once the weight is sharded. Delete that tensor first, build the weight "
                    "from a clone(), or tie the two by assigning the Parameter itself."
                )
    return found


def handed_out(parameter: Tensor) -> Views:
    """The views that a managed parameter knows of."""
    edits = vars(parameter)["_zero"].member.edits
    views = (view for reference in edits.handed_out if (view := reference()) is not None)
    return [(view, geometry) for view in views if (geometry := geometry_in(view, parameter))]


def follow_when_changed(views: Views, parameter: Tensor) -> None:
    """A frozen weight may never change. Until it does, the tensor that it was built from stays an ordinary one."""
    references, weight = [(weakref.ref(tensor), geometry) for tensor, geometry in views], weakref.ref(parameter)
    handle = vars(parameter)["_zero"]
    sources, member = handle.sharded.sources, handle.member
    sources[member] = [(_torch.version_watch(tensor), _torch.version(tensor)) for tensor, _ in views]

    def follow_now() -> None:
        sources.pop(member, None)
        if (now := weight()) is not None:
            follow([(tensor, geometry) for each, geometry in references if (tensor := each()) is not None], now)

    handle.chunk.on_change.append(follow_now)


def follow(views: Views, parameter: Tensor) -> None:
    """Make them views of what ``parameter`` is now."""
    for tensor, (shape, strides, offset) in views:
        with torch.inference_mode(False), torch.enable_grad():
            base = parameter if tensor.grad_fn else parameter.data
            new = base.as_strided(shape, strides or base.stride(), base.storage_offset() + offset)
        _torch.swap(tensor, new)
        vars(tensor).pop("_zero", None)
        vars(tensor).update(vars(new))
        if isinstance(parameter, ManagedParameter):
            parameter._zero.member.edits.hand_out(tensor)
