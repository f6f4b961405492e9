"""Reading an optimizer's ``param_groups``."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ignite_zero._sharding.stored import is_wrapper_class

ParamGroup = Mapping[str, Any]


def parameters_of(group: ParamGroup) -> list[Tensor]:
    """Return a group's parameters, without quantised wrappers. Those are frozen, and stay as they are in every call."""
    return [parameter for parameter in group["params"] if not is_wrapper_class(type(parameter))]  # type: ignore[arg-type]


def settings_of(group: ParamGroup) -> dict[str, object]:
    return {name: value for name, value in group.items() if name != "params"}


def hyperparameters(groups: Sequence[ParamGroup]) -> dict[str, str]:
    """Return, as text, the settings that the ranks can compare without waiting for the device."""
    found = {}
    for index, group in enumerate(groups):
        for name, value in group.items():
            if name not in ("params", "param_names") and _is_comparable(value):
                found[f"{name} of group {index}"] = repr(value.tolist() if isinstance(value, Tensor) else value)
    return found


def _is_comparable(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_comparable, value))
    return isinstance(value, int | float | str | None) or (isinstance(value, Tensor) and value.is_cpu)


def counts_steps_on_device(group: ParamGroup) -> bool:
    """Return whether torch keeps the state ``step`` of this group's parameters beside them, and not on the CPU."""
    return bool(group.get("fused") or group.get("capturable"))
