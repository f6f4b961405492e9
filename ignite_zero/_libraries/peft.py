"""What is particular to peft. It asks for a whole ``state_dict()`` to save an adapter, and compares addresses."""

import inspect
import sys
import warnings
from collections.abc import Callable
from types import FrameType

from torch import Tensor, nn

_PICK = "get_peft_model_state_dict"  # peft's function that picks an adapter's entries from a whole state
Select = Callable[[dict[str, object]], dict[str, Tensor]]


def _callers_up_to_peft() -> list[FrameType]:
    """Return the callers from the innermost up to peft's ``get_peft_model_state_dict``, if that is among them."""
    pick = getattr(sys.modules.get("peft"), _PICK, None)
    frames = []
    frame: FrameType | None = sys._getframe(2)  # a frame that refers to itself would keep its callers' variables
    while pick and frame:
        frames.append(frame)
        if frame.f_code.co_name == _PICK and frame.f_globals.get("__name__") == pick.__module__:
            return frames
        frame = frame.f_back
    return []


def is_asking() -> bool:
    """Return whether it is peft that asks for the state."""
    return bool(_callers_up_to_peft())


def selection(module: nn.Module) -> Select | None:
    """If it is peft that asks for a module's state, return the function that picks the entries which peft will use."""
    frames = _callers_up_to_peft()
    if any(frame.f_code.co_name == "adapter_state_dict" for frame in frames):
        return lambda state: {}  # of a module in ``modules_to_save``, it wants only the keys
    if frames and frames[-1].f_locals["model"] is module:
        return _with_same_arguments(getattr(sys.modules["peft"], _PICK), frames[-1])
    return None


def _with_same_arguments(pick: Callable[..., dict[str, Tensor]], frame: FrameType) -> Select:
    """Return a function that calls ``pick`` as it has been called in ``frame``, but on another state."""
    arguments = {name: frame.f_locals[name] for name in inspect.signature(pick).parameters}

    def select(state: dict[str, object]) -> dict[str, Tensor]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # peft's own call will give the same warnings
            return pick(**arguments | {"state_dict": state})

    return select


def compares_addresses(caller: FrameType | None) -> bool:
    """Return whether ``data_ptr()`` is called by the part of peft that only wants to know if two weights are tied."""
    return caller is not None and caller.f_globals.get("__name__") == "peft.tuners.tuners_utils"
