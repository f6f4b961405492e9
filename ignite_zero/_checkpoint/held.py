"""Models, optimizers and other objects that an engine holds under its ``state_dict_user_keys``.

Ignite pickles such an object whole, and a load puts a copy in its place. MONAI's ``AdversarialTrainer`` holds its
networks and optimizers in this way. A sharded object cannot be saved by one rank, and loading a pickle runs code. So
each held object is saved beside its engine, as ``"trainer.g_network"``, and is loaded in place.
"""

from collections.abc import Mapping

from ignite.engine import Engine

from ignite_zero._checkpoint.objects import unwrapped
from ignite_zero._tree import StateDict, find, leaves

_HELD_KEYS = "ignite_zero_held"  # in an engine's saved state, the keys that were left out of it


def with_held_objects(objects: StateDict) -> StateDict:
    """Return ``objects``, and what their engines hold that is not among them yet."""
    known = {id(unwrapped(obj)) for _, obj in leaves(objects)}
    added = {}
    for name, held in _held_by_engines(objects).items():
        identities = {id(unwrapped(obj)) for _, obj in leaves(held)}
        if not identities <= known:
            added[name] = held
            known |= identities
    return {**objects, **added} if added else objects


def without_unsaved(objects: StateDict, checkpoint: object) -> StateDict:
    """Return ``objects`` without the held ones that the checkpoint has under another name, or inside their engine."""
    saved = checkpoint if isinstance(checkpoint, Mapping) else {}
    held = _held_by_engines(objects)
    return {name: obj for name, obj in objects.items() if name not in held or name in saved}


def engine_state(engine: Engine) -> StateDict:
    """Return the engine's ``state_dict`` without the objects that it holds."""
    state = engine.state_dict()
    held_keys = [key for key in _held_by(engine) if key in state]
    for key in held_keys:
        del state[key]
    if held_keys:
        state[_HELD_KEYS] = held_keys
    return state


def complete_state(engine: Engine, saved: StateDict) -> StateDict:
    """Return a saved ``engine_state`` with the engine's live objects, so that loading it leaves them in place."""
    live = _held_by(engine)
    held = {key: live[key] for key in saved.get(_HELD_KEYS, ()) if key in live}
    return {**saved, **held}


def _held_by_engines(objects: StateDict) -> StateDict:
    """Return what the engines among ``objects`` hold, under names such as ``"trainer.g_network"``."""
    found = {}
    for name, engine in find(objects, Engine).items():
        for key, held in _held_by(engine).items():
            found[f"{name}.{key}"] = held
    return found


def _held_by(engine: Engine) -> StateDict:
    values = {key: getattr(engine.state, key, None) for key in engine.state_dict_user_keys}
    return {key: value for key, value in values.items() if _is_made_of_objects(value)}


def _is_made_of_objects(value: object) -> bool:
    """Return whether ``value`` is an object with a ``state_dict``, or a list or dict of such objects."""
    classes = {type(leaf) for _, leaf in leaves(value)}
    return bool(classes) and all(hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict") for cls in classes)
