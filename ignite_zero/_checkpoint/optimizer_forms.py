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
        name_length = _words_in_name(words, known)
        if section not in sections or name_length is None:
            raise _mismatch(f"{flat_key!r} belongs to no parameter of this {type(optimizer).__name__}")
        branch = sections[section].setdefault(".".join(words[:name_length]), {})
        for word in words[name_length:-1]:
            branch = branch.setdefault(word, {})
        branch[words[-1]] = value

    groups = []
    for live_group, group_names in zip(optimizer.param_groups, names):
        for name in group_names:
            if name not in sections["param_groups"]:
                raise _mismatch(f"it has nothing for {name or 'a parameter without a name'}")
        # Each parameter of a group was saved with a copy of the group's settings.
        settings = sections["param_groups"][group_names[0]] if group_names else {}
        groups.append({**live_group, **settings, "params": list(group_names)})
    return {"state": sections["state"], "param_groups": groups}


def _words_in_name(words: list[str], known: set[str | None]) -> int | None:
    """Return how many of the first words of a flat key make up a parameter's name, which has dots of its own."""
    for count in range(len(words)):
        if ".".join(words[:count]) in known:
            return count
    return None


def _mismatch(problem: str) -> ValueError:
    return ValueError(
        f"The optimizer's state was saved with flatten_optimizer_state_dict=True, and {problem}. Nothing was loaded. "
        "Load the model in the same call, and give the optimizer the parameters that were saved."
    )


def with_indices(saved: StateDict, names: Names) -> StateDict:
    """Return a state that is keyed by the parameters' indices. ``saved`` may have them as text, or have names."""
    saved_keys = parameter_keys(saved["param_groups"])
    states = saved.get("state", {})
    if not any(isinstance(key, str) for key in saved_keys):
        index_of = {str(index): index for index in saved_keys}
        return {**saved, "state": {index_of.get(str(key), key): state for key, state in states.items()}}

    groups = [dict(group) for group in saved["param_groups"]]
    for group, live_names in zip(groups, names):
        if set(live_names) == set(group["params"]):  # The same parameters may have been saved in another order.
            group["params"] = live_names
    index_of = {name: index for index, name in enumerate(parameter_keys(groups))}
    for group in groups:
        group["params"] = [index_of[name] for name in group["params"]]
    states = {index_of.get(str(key), str(key)): state for key, state in states.items()}
    return {**saved, "param_groups": groups, "state": states}


def parameter_keys(saved_groups: Sequence[StateDict]) -> list[Any]:
    """Return what stands for each parameter in an optimizer's saved groups, in order: its index or its name."""
    return [key for group in saved_groups for key in group["params"]]
