"""What is particular to transformers. Its ``save_pretrained`` asks every rank for a whole ``state_dict()``."""

import sys
from types import FrameType


def writes_on_this_rank() -> bool | None:
    """Return whether ``save_pretrained`` will write on this rank, or ``None`` if it is not what asks for the state."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "state_dict" and _is_saving(frame.f_back)):
        frame = frame.f_back
    return frame.f_back.f_locals.get("save_on_this_rank") if frame and frame.f_back else None


def _is_saving(frame: FrameType | None) -> bool:
    if frame is None or frame.f_code.co_name != "save_pretrained":
        return False
    return frame.f_globals.get("__name__") == "transformers.modeling_utils"
