"""NumPy arrays over a weight's memory. Unlike a tensor, an array cannot be given other memory, or become a proxy.

So the memory that a weight had before sharding is kept equal to the weight for as long as an array uses it
(``_sharding/snapshots.py``), and the weight gets that memory back when it becomes an ordinary one again.
"""

import weakref
from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ignite_zero._tensors.handles import handle_of
from ignite_zero._tensors.search import arrays_over
from ignite_zero._tensors.views import Views

_memories = WeakIdKeyDictionary()  # by parameter, a weak reference to its memory from before sharding


def note_arrays(parameters: Iterable[Tensor], views_of: Mapping[int, Views]) -> None:
    """Remember the memory of each ordinary parameter that an array uses, given the views by a parameter's id."""
    views = [view for found in views_of.values() for view, _ in found]
    under_arrays = {id(tensor) for _, tensor in arrays_over(views)}
    for parameter in parameters:
        bases = [view for view, _ in views_of.get(id(parameter), []) if id(view) in under_arrays]
        if bases:
            memory = parameter.data
            _memories[parameter] = weakref.ref(memory)
            for base in bases:  # such a tensor lives as long as its array, and now keeps ``memory`` alive
                vars(base)["_zero_memory"] = memory


def memory_of(parameter: Tensor) -> Tensor | None:
    """Return a parameter's memory from before sharding, if an array still uses it."""
    reference = _memories.get(parameter)
    return None if reference is None else reference()


def follow_weights(parameters: Iterable[Tensor]) -> None:
    """Have the arrays of parameters that have just moved into chunks follow them."""
    for parameter in parameters:
        memory = memory_of(parameter)
        handle = handle_of(parameter)
        if memory is not None and handle is not None:
            handle.sharded.user_tensors.snapshots.add_array_memory(memory, handle.chunk, handle.member)
