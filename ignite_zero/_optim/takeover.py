"""Replacing the methods and the ``state`` of the user's optimizer while it is inside a ``ZeroOptimizer``."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import NoReturn

from ignite_zero import _torch
from ignite_zero._optim.view import StateElsewhere
from ignite_zero._optim.wrapped import Call, Wrapped

_ONLY_ON_THE_WRAPPER = ("step", "state_dict", "load_state_dict", "add_param_group")


def _refuse_call(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "This optimizer is inside a ZeroOptimizer, which holds its state. Call the method on the ZeroOptimizer."
    )


_torch.hide_from_schedulers(_refuse_call)


def take_over(wrapped: Wrapped, state: StateElsewhere, run_method: Callable[[Call], object]) -> None:
    """Give the optimizer ``state``, and have the methods that its class has added go to ``run_method``.

    Its ``step`` and the like raise from now on. ``run_method`` is held weakly, since the user may keep the optimizer
    and drop the ``ZeroOptimizer``.
    """
    weak_run_method = weakref.WeakMethod(run_method)
    cls = type(wrapped.optimizer)
    weak_wrapped = weakref.ref(wrapped)

    def forwarded(name: str) -> Callable[..., object]:
        @functools.wraps(getattr(cls, name))
        def method(*args: object, **kwargs: object) -> object:
            run = weak_run_method()
            target = weak_wrapped()
            if run is None or target is None:
                raise RuntimeError(f"{name}() was taken from a ZeroOptimizer that has been dropped. Look it up again.")
            return run(Call(target, name, args, kwargs))

        return method

    methods: dict[str, object] = dict.fromkeys(_ONLY_ON_THE_WRAPPER, _refuse_call)
    methods |= {name: forwarded(name) for name in wrapped.own_methods()}
    attributes = vars(wrapped.optimizer)
    wrapped.replaced = {name: attributes.get(name) for name in methods}
    attributes.update(methods, state=state)


def check_step_not_replaced(wrapped: Wrapped) -> None:
    """Raise if the user has assigned a ``step`` to the optimizer since ``take_over``."""
    if vars(wrapped.optimizer).get("step") is not _refuse_call:
        raise RuntimeError(
            f"The step of the {wrapped.name} inside this ZeroOptimizer has been replaced, which would have no effect. "
            "Replace it before you build the ZeroOptimizer, or replace the ZeroOptimizer's own."
        )


def give_back(wrapped: Wrapped) -> None:
    """Make the user's optimizer an ordinary one again, without the state of its parameters."""
    attributes = vars(wrapped.optimizer)
    for name, original in wrapped.replaced.items():
        attributes.pop(name, None)
        if original:
            attributes[name] = original
    if wrapped.replaced:
        attributes["state"] = collections.defaultdict(dict, wrapped.loose)
    if wrapped.was_paged:
        attributes["is_paged"] = True
