"""What is particular to transformers. Its ``save_pretrained`` asks every rank for a whole ``state_dict()``."""

import sys
from types import FrameType


def writes_on_this_rank() -> bool | None:
    """Return whether ``save_pretrained`` will write on this rank, or ``None`` if it is not what asks for the state."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        caller = frame.f_back
        if frame.f_code.co_name == "state_dict" and caller is not None and _is_save_pretrained(caller):
            return caller.f_locals.get("save_on_this_rank")
        frame = caller
    return None


def _is_save_pretrained(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "save_pretrained" and frame.f_globals.get("__name__") == "transformers.modeling_utils"
    )
