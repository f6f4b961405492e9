"""Other tensors over a parameter's memory, such as an earlier ``p.data``.

They *follow* the parameter: when sharding gives it other memory or none, each becomes a view of the new parameter.
"""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._tensors.geometry import Geometry, geometry_of
from ignite_zero._tensors.parameters import ManagedParameter
from ignite_zero._tensors.proxy import ProxyTensor
from ignite_zero._tensors.search import keep_for_numpy, tensors_over

Views = list[tuple[Tensor, Geometry]]


def _extent(tensor: Tensor) -> range:
    """Return the range of bytes in a tensor's storage from its first element to its last."""
    start = int(tensor.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(start * tensor.itemsize, (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors of one storage have a byte in common. Two columns of one matrix have none."""
    one = _extent(first)
    other = _extent(second)
    if max(one.start, other.start) >= min(one.stop, other.stop):
        return False
    if len(one) == first.nbytes and len(other) == second.nbytes:  # neither has gaps
        return True
    start = min(one.start, other.start)
    marks = torch.zeros(max(one.stop, other.stop) - start, dtype=torch.bool, device="cpu")  # one for each byte

    def bytes_of(tensor: Tensor) -> Tensor:
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), _extent(tensor).start - start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())


def geometry_in(tensor: Tensor, parameter: Tensor) -> Geometry | None:
    """Return where ``tensor`` lies in ``parameter``, or ``None`` unless it is a view with the same dtype.

    The strides are empty for all of a parameter that has gaps. Sharding closes the gaps, which changes the strides.
    """
    if tensor.dtype != parameter.dtype or tensor.is_conj():
        return None
    if isinstance(tensor, ProxyTensor):
        return geometry_of(tensor) if tensor._zero == getattr(parameter, "_zero", None) else None
    if _torch.storage_id(tensor) != _torch.storage_id(parameter):
        return None
    inner = _extent(tensor)
    outer = _extent(parameter)
    is_dense = len(outer) == parameter.nbytes
    if tensor.shape == parameter.shape and inner == outer and tensor.stride() == parameter.stride():
        strides = tensor.stride() if is_dense else ()
        return tensor.shape, strides, 0
    if is_dense and inner and outer.start <= inner.start and inner.stop <= outer.stop:
        return tensor.shape, tensor.stride(), tensor.storage_offset() - parameter.storage_offset()
    return None


def _by_storage(parameters: Mapping[str, Tensor]) -> dict[int, dict[str, Tensor]]:
    """Group the ordinary parameters that have memory by the id of their storage."""
    found: dict[int, dict[str, Tensor]] = {}
    for name, parameter in parameters.items():
        if parameter.numel() and not (parameter.is_meta or isinstance(parameter, ManagedParameter)):
            found.setdefault(_torch.storage_id(parameter), {})[name] = parameter
    return found


def tie_error(first: str, second: str, advice: str) -> ValueError:
    """Return the error for two named parameters that share memory."""
    return ValueError(
        f"{first!r} and {second!r} are different Parameters in the same memory, and sharding would part them. To tie "
        f"weights, assign the Parameter itself: b.weight = a.weight. {advice}"
    )


def _refuse_overlaps(sharing: Mapping[str, Tensor]) -> None:
    """Raise if any two of the parameters in one storage overlap."""
    extents = {name: _extent(parameter) for name, parameter in sharing.items()}
    names = sorted(extents, key=lambda name: extents[name].start)
    for index, name in enumerate(names):
        for later in names[index + 1 :]:
            if extents[later].start >= extents[name].stop:
                break
            if _overlap(sharing[name], sharing[later]):
                raise tie_error(name, later, "For a transposed tie, use a.weight.t() in forward.")


def find_views(parameters: Mapping[str, Tensor], device: torch.device) -> dict[int, Views]:
    """Return the views of each parameter, by the parameter's id. Raise for a view that cannot follow its parameter.

    A parameter that is on its way to another device leaves its views behind, as it does in plain PyTorch.
    """
    storages = _by_storage(parameters)
    viewed = set()  # the storages that have other users than the parameters in them
    for storage, sharing in storages.items():
        _refuse_overlaps(sharing)
        first = next(iter(sharing.values()))
        if first.device == device and _torch.storage_users(first) >= _torch.SOLE_USER + len(sharing):
            viewed.add(storage)
    if not viewed:
        return {}

    found: dict[int, Views] = {}
    parameter_ids = set(map(id, parameters.values()))
    for tensor in tensors_over(viewed):
        if id(tensor) in parameter_ids:
            continue
        for name, parameter in storages[_torch.storage_id(tensor)].items():
            if not _overlap(tensor, parameter):
                continue
            geometry = None if isinstance(tensor, nn.Parameter) else geometry_in(tensor, parameter)
            if geometry:
                found.setdefault(id(parameter), []).append((keep_for_numpy(tensor), geometry))
            elif parameter.requires_grad:
                raise ValueError(
                    f"{name!r} shares its memory with a {type(tensor).__name__} of shape {tuple(tensor.shape)}, which "
                    "would keep today's values once the weight is sharded. Delete that tensor first, build the weight "
                    "from a clone(), or tie the two by assigning the Parameter itself."
                )
    return found


def handed_out(parameter: Tensor) -> Views:
    """Return the living views that a managed parameter has handed out, such as its ``.data``."""
    views = []
    for reference in vars(parameter)["_zero"].member.edits.handed_out:
        view = reference()
        if view is None:
            continue
        geometry = geometry_in(view, parameter)
        if geometry:
            views.append((view, geometry))
    return views


def follow_when_changed(views: Views, parameter: Tensor) -> None:
    """Have ``views`` follow a frozen weight once it changes, which may be never. Until then they stay ordinary."""
    references = [(weakref.ref(tensor), geometry) for tensor, geometry in views]
    weight_reference = weakref.ref(parameter)
    handle = vars(parameter)["_zero"]
    member = handle.member
    user_tensors = weakref.ref(handle.sharded.user_tensors)  # see Note [Who owns what]
    handle.sharded.user_tensors.watch_sources(member, [tensor for tensor, _ in views])

    def follow_now() -> None:
        record = user_tensors()
        if record is not None:
            record.forget_sources(member)
        weight = weight_reference()
        if weight is not None:
            found = [(reference(), geometry) for reference, geometry in references]
            follow([(tensor, geometry) for tensor, geometry in found if tensor is not None], weight)

    handle.chunk.on_change.append(follow_now)


def follow(views: Views, parameter: Tensor) -> None:
    """Turn ``views``, in place, into views of what ``parameter`` is now."""
    for tensor, (shape, strides, offset) in views:
        with torch.inference_mode(False), torch.enable_grad():
            base = parameter if tensor.grad_fn else parameter.data
            new = base.as_strided(shape, strides or base.stride(), base.storage_offset() + offset)
        _torch.swap(tensor, new)
        vars(tensor).pop("_zero", None)
        vars(tensor).update(vars(new))
        if isinstance(parameter, ManagedParameter):
            parameter._zero.member.edits.hand_out(tensor)
