"""What is particular to peft. It asks for a whole ``state_dict()`` to save an adapter, and compares addresses."""

import inspect
import sys
import warnings
from collections.abc import Callable
from types import FrameType

from torch import Tensor

Select = Callable[[dict[str, object]], dict[str, Tensor]]


def selection() -> Select | None:
    """If it is peft that asks for the state: the function with which it will pick an adapter's entries."""
    pick = getattr(sys.modules.get("peft"), "get_peft_model_state_dict", None)
    frame: FrameType | None = sys._getframe(1)  # a frame that refers to itself would keep its callers' variables
    while pick and frame:
        if frame.f_code.co_name == pick.__name__ and frame.f_globals.get("__name__") == pick.__module__:
            return _bound(pick, frame)
        frame = frame.f_back
    return None


def _bound(pick: Callable[..., dict[str, Tensor]], frame: FrameType) -> Select:
    arguments = {name: frame.f_locals[name] for name in inspect.signature(pick).parameters}

    def select(state: dict[str, object]) -> dict[str, Tensor]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # peft's own call will give them
            return pick(**arguments | {"state_dict": state})

    return select


def compares_addresses(caller: FrameType | None) -> bool:
    """Whether ``data_ptr()`` is called by the part of peft that only wants to know if two weights are tied."""
    return caller is not None and caller.f_globals.get("__name__") == "peft.tuners.tuners_utils"
