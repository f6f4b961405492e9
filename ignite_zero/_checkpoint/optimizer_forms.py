"""The forms in which torch's distributed tools store an optimizer's state, converted to that of ``state_dict()``."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from ignite_zero._tree import StateDict

Names = Sequence[Sequence[str | None]]  # for each of the live optimizer's groups, the names of its parameters


def is_flattened(saved: object) -> bool:
    """Return whether a state was saved with ``flatten_optimizer_state_dict=True``."""
    return isinstance(saved, Mapping) and any(str(key).startswith("param_groups.") for key in saved)


def unflattened(optimizer: Optimizer, saved: StateDict, names: Names) -> StateDict:
    """Nest a state with keys such as ``state.0.weight.exp_avg`` and ``param_groups.0.weight.lr``, by parameter name."""
    known = {name for group in names for name in group}
    sections: dict[str, dict[str | None, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for flat_key, value in saved.items():
        section, *words = flat_key.split(".")
        length = next((length for length in range(len(words)) if ".".join(words[:length]) in known), None)
        if section not in sections or length is None:
            raise _mismatch(f"{flat_key!r} belongs to no parameter of this {type(optimizer).__name__}")
        branch = sections[section].setdefault(".".join(words[:length]), {})
        for word in words[length:-1]:
            branch = branch.setdefault(word, {})
        branch[words[-1]] = value
    groups = []
    for live_group, group_names in zip(optimizer.param_groups, names):
        settings = [sections["param_groups"].get(name) for name in group_names]
        if None in settings:
            raise _mismatch(f"it has nothing for {group_names[settings.index(None)] or 'a parameter without a name'}")
        groups.append({**live_group, **(settings[0] or {} if settings else {}), "params": list(group_names)})
    return {"state": sections["state"], "param_groups": groups}


def _mismatch(problem: str) -> ValueError:
    return ValueError(
        f"The optimizer's state was saved with flatten_optimizer_state_dict=True, and {problem}. Nothing was loaded. "
        "Load the model in the same call, and give the optimizer the parameters that were saved."
    )


def with_indices(saved: StateDict, names: Names) -> StateDict:
    """Key a state by the parameters' indices. It may be keyed by the index as text, or by the parameter's name."""
    ids = [key for group in saved["param_groups"] for key in group["params"]]
    states = saved.get("state", {})
    if not any(isinstance(key, str) for key in ids):
        numbers = {str(key): key for key in ids}
        return {**saved, "state": {numbers.get(str(key), key): state for key, state in states.items()}}
    groups = [dict(group) for group in saved["param_groups"]]
    for group, live_names in zip(groups, names):
        if set(live_names) == set(group["params"]):
            group["params"] = live_names
    ordered = [name for group in groups for name in group["params"]]
    index = {name: number for number, name in enumerate(ordered)}
    groups = [{**group, "params": [index[name] for name in group["params"]]} for group in groups]
    states = {index.get(str(key), str(key)): state for key, state in states.items()}
    return {**saved, "param_groups": groups, "state": states}
