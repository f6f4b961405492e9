"""Tensors and storages: versions, counts of users, and tensors without memory."""

import contextlib
import operator
import sys
from collections.abc import Callable, Sequence
from types import GetSetDescriptorType
from typing import TypeVar

import torch
from torch import Tensor

from ignite_zero._torch.support import looking_up, unsupported

with looking_up():
    NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
    without_subclass_functions = torch._C.DisableTorchFunctionSubclass
    id_of_storage = torch._C._storage_address  # type: ignore[attr-defined]
    """Like ``storage_id``, but raises for a tensor without a storage."""
    raw_grad: GetSetDescriptorType = vars(torch._C.TensorBase)["grad"]
    raw_data: GetSetDescriptorType = vars(torch._C.TensorBase)["data"]
    _make_wrapper = Tensor._make_wrapper_subclass
    _swap_impl = torch._C._swap_tensor_impl
    _has_storage = torch._C._has_storage
    _lazy_clone = torch._lazy_clone
    _is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
    _is_zeros = Tensor._is_zerotensor
    _storage_use_count = torch._C._storage_Use_Count
    _tensor_use_count = torch._C.TensorBase._use_count  # type: ignore[attr-defined]
    _forbid_data_ptr = torch._C._set_throw_on_mutable_data_ptr

T = TypeVar("T", bound=Tensor)
SOLE_USER = 2  # the ``storage_users`` of a new tensor: the tensor, and the storage's Python object
PARAMETER_FLAG = "_is_param"  # the attribute that ``nn.Parameter(tensor)`` sets on a tensor of a subclass
NO_MEMORY = (
    "A sharded weight or gradient has no memory here that could be shared. Copy the values instead, as in "
    "`a.data.copy_(b)` in place of `a.data = b.data`, or work inside `with gathered(model)`."
)

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
"""Like ``version``, but runs no Python, and raises for an inference tensor."""


def _guard_data_assignment() -> tuple[torch._C.DispatchKeySet, list[torch.library.Library]]:
    """Make ``plain.data = proxy`` raise. That assignment would bypass ``__torch_dispatch__`` and leave a null pointer.

    The assignment's only check is an operator. We catch that operator under a spare dispatch key, which only tensors
    without storage carry. Return the key, and the libraries that must stay alive for the guard to hold.
    """

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if type(target).__torch_dispatch__ is Tensor.__torch_dispatch__:
            raise RuntimeError(NO_MEMORY)
        return target.is_meta == source.is_meta

    key = "TESTING_ONLY_GenericWrapper"
    try:
        other_operators = torch.library.Library("_", "IMPL")
        aten = torch.library.Library("aten", "IMPL")
        other_operators.fallback(torch.library.fallthrough_kernel, key)
        aten.impl("_has_compatible_shallow_copy_type", is_compatible, key)
        return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key)), [other_operators, aten]
    except (AttributeError, RuntimeError, TypeError) as error:
        raise unsupported(error) from error


_GUARD_KEYS, _libraries = _guard_data_assignment()


def without_storage(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | torch.SymInt,
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    """Return a tensor without memory, all of whose operations go to ``cls.__torch_dispatch__``."""
    options: dict[str, object] = {"_extra_dispatch_keys": _GUARD_KEYS}
    if strides is not None:
        options.update(strides=strides, storage_offset=offset)
    tensor = _make_wrapper(cls, shape, dtype=dtype, device=device, **options)  # type: ignore[arg-type]
    _forbid_data_ptr(tensor)
    return tensor  # type: ignore[return-value]


def set_device_of_wrapper(wrapper: T, device: torch.device) -> T:
    """Change in place the device that a tensor without memory reports, and return the tensor."""
    if wrapper.device != device:
        geometry = {"strides": wrapper.stride(), "storage_offset": wrapper.storage_offset()}
        moved = _make_wrapper(type(wrapper), wrapper.shape, dtype=wrapper.dtype, device=device, **geometry)  # type: ignore[arg-type]
        swap(wrapper, moved)
    return wrapper


def swap(first: Tensor, second: Tensor) -> None:
    """Exchange the data and the classes of two tensor objects. Unlike ``swap_tensors``, allow weak references.

    Each object keeps its own ``__dict__``.
    """
    _swap_impl(first, second)
    first_class = first.__class__
    first.__class__ = second.__class__
    second.__class__ = first_class


def storage_id(tensor: Tensor) -> int:
    """Return a number that is the same for all tensors over one storage, or 0 for a tensor that has no storage."""
    try:
        return id_of_storage(tensor)
    except RuntimeError:
        return 0


def storage_users(tensor: Tensor) -> int:
    """Return a count that rises by one for each further tensor over the same storage."""
    return _storage_use_count(tensor.untyped_storage()._cdata)


def is_sole_user(tensor: Tensor) -> bool:
    """Return whether no other tensor shares the storage of ``tensor``."""
    return storage_users(tensor) <= SOLE_USER


def holders(tensor: Tensor) -> tuple[bool, int]:
    """Return whether ``tensor`` is a view, and a count that rises with each holder of it, its base or its storage."""
    base = tensor._base
    count = _tensor_use_count(tensor) + sys.getrefcount(tensor)
    if base is not None:
        count += _tensor_use_count(base) + sys.getrefcount(base)
    if _has_storage(tensor):
        count += _storage_use_count(id_of_storage(tensor))
    return base is not None, count


def holds_its_values(tensor: Tensor) -> bool:
    """Return whether the memory of ``tensor`` can be read as it is.

    Autograd's zero tensors have no memory, for example, and a conjugate is only marked as one.
    """
    is_lazy = tensor.is_conj() or tensor.is_neg() or _is_zeros(tensor)
    return type(tensor) is Tensor and tensor.is_contiguous() and not is_lazy


def version(tensor: Tensor) -> int:
    """Return a count that rises with each change in place, or 0 for an inference tensor, which keeps no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def version_watch(tensor: Tensor) -> Tensor:
    """Return an empty tensor whose ``version`` follows that of ``tensor``, without keeping its memory alive."""
    watch = tensor.detach()
    watch.data = tensor.new_empty(0)
    return watch


def mark_unwritten(tensor: Tensor) -> None:
    """Make ``is_unwritten`` true until the next write access to the storage through any tensor, ``.data`` included.

    A lazy clone makes the storage copy-on-write. The clone is dropped at once, so that access copies nothing.
    """
    if not _is_copy_on_write(tensor):
        with contextlib.suppress(RuntimeError):  # memory that torch has not allocated, such as shared memory
            _lazy_clone(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Return whether nothing has asked for write access since ``mark_unwritten``. ``numpy()`` and saving ask for it."""
    return _is_copy_on_write(tensor)


def offset_in_file(tensor: Tensor) -> int | None:
    """Return where the storage lies in its file, for a tensor that ``torch.load`` has put on the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
