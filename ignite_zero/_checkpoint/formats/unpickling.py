"""``torch.load(weights_only=True)``, which also reads numpy's numbers, since plain runs so often save some.

numpy's own constructors can be made to build arrays of objects, so the file only gets to call stand-ins for them.
"""

import pickle
import re
from typing import Any, Literal

import numpy
import torch

from ignite_zero import _tree
from ignite_zero._checkpoint.formats import limits


class _Dtype:
    """Stands in for ``numpy.dtype``, and accepts only booleans and numbers."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufc]\d+", code):
            raise pickle.UnpicklingError(f"GLOBAL numpy.dtype({code!r})")
        self.value = numpy.dtype(code)

    def __setstate__(self, state: tuple[int, Literal["<", ">", "|", "="]]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    """Stands in for ``numpy.ndarray``."""

    def __init__(self, *_: object) -> None:
        self.value: numpy.ndarray | None = None

    def __setstate__(self, state: tuple[int, tuple[int, ...], _Dtype, bool, bytes]) -> None:
        _, shape, dtype, fortran, data = state
        self.value = numpy.frombuffer(data, dtype.value).reshape(shape, order="F" if fortran else "C").copy()


def _scalar(dtype: _Dtype, data: bytes) -> numpy.generic:
    return numpy.frombuffer(data, dtype.value)[0]


# Each stand-in, with the name that a pickle calls it by. numpy 2 has renamed ``core`` to ``_core``.
_STAND_INS: list[Any] = [(_Dtype, "numpy.dtype"), (_Array, "numpy.ndarray"), (lambda: b"", "builtins.bytes")]
for _module in ("numpy.core.multiarray", "numpy._core.multiarray"):
    _STAND_INS += [(_Array, f"{_module}._reconstruct"), (_scalar, f"{_module}.scalar")]


def load(file: Any, device: str, source: object = "The checkpoint") -> Any:
    """Return the state in an open file, read from its start. ``source`` names the file in errors."""
    file.seek(0)
    user_allows_numpy = numpy.dtype in torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([] if user_allows_numpy else _STAND_INS):
        state = torch.load(file, map_location=device, weights_only=True)
    limits.check_structure(source, state)
    if user_allows_numpy:
        return state
    return _tree.rebuild(state, lambda _, leaf: leaf.value if isinstance(leaf, _Array | _Dtype) else leaf)


def why_unsafe(error: pickle.UnpicklingError) -> str:
    """Return the cause of a refusal and the cure, without torch's advice to turn the protection off."""
    found = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
    if found is None:
        return "It needs more than torch.load(weights_only=True) reads. Save plain values, with the default protocol."
    return (
        f"It holds a {found[1] or found[2]}. Keep state to tensors and plain values, or, if you trust it, "
        "allow that class with torch.serialization.add_safe_globals."
    )
