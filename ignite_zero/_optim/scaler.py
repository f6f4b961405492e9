"""The loss scale for fp16."""

from collections.abc import Mapping

_FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_GROWTH_INTERVAL = 1000
_HYSTERESIS = 2
_MOST_SKIPS = 30  # enough to bring the scale from its largest down to 1


class LossScaler:
    """A fixed or a dynamic loss scale.

    A dynamic scale doubles after a long run of good steps. From the second overflow after that, each overflow halves
    it. A lone overflow is more often an odd batch than a scale that is too high.
    """

    def __init__(self, setting: float | str) -> None:
        self._dynamic = setting == "dynamic"
        self.scale = _FIRST_SCALE if self._dynamic else float(setting)
        self._good_steps = 0
        self._skips = 0  # in a row
        self._tolerance = _HYSTERESIS  # the overflows until the scale is halved

    def update(self, overflow: bool) -> None:
        """Adapt the scale after a step. Raise if steps keep being skipped."""
        self._good_steps = 0 if overflow else self._good_steps + 1
        self._skips = self._skips + 1 if overflow else 0
        if self._dynamic and overflow:
            self._tolerance = max(self._tolerance - 1, 0)
            if not self._tolerance:
                self.scale = max(self.scale / 2, 1.0)
        elif self._dynamic and self._good_steps % _GROWTH_INTERVAL == 0:
            self.scale = min(self.scale * 2, _LARGEST_SCALE)
            self._tolerance = _HYSTERESIS
        if self._skips >= _MOST_SKIPS:
            if self._dynamic:
                cure = "look for a NaN in the data or the loss"
            else:
                cure = "lower loss_scale or make it 'dynamic'"
            raise FloatingPointError(
                f"{self._skips} steps in a row were skipped because the gradients overflowed, the last at a loss scale "
                f"of {self.scale:g}. Use precision='bf16', lower the learning rate, or {cure}."
            )

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "good_steps": self._good_steps, "skips": self._skips, "tolerance": self._tolerance}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Load the counts, and a dynamic scale. A fixed scale is the user's setting, and stays."""
        if self._dynamic:
            self.scale = float(state["scale"])
        self._good_steps = int(state["good_steps"])
        self._skips = int(state["skips"])
        self._tolerance = int(state["tolerance"])
