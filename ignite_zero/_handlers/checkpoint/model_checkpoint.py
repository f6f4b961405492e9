"""``ModelCheckpoint``: a ``Checkpoint`` that makes its own ``DiskSaver``, and is given its objects at each call."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ignite.handlers
from ignite.engine import Engine
from ignite.handlers import DiskSaver

from ignite_zero import _ignite
from ignite_zero._checkpoint.held import with_held_objects
from ignite_zero._handlers.checkpoint.handler import Checkpoint, follow_run
from ignite_zero._tree import StateDict


class _IgnitesModelCheckpoint(ignite.handlers.ModelCheckpoint):
    """A base that makes ours an instance of Ignite's ``ModelCheckpoint``, but takes a ``Checkpoint``'s arguments."""

    __init__ = ignite.handlers.Checkpoint.__init__  # type: ignore[assignment]


class ModelCheckpoint(Checkpoint, _IgnitesModelCheckpoint):  # type: ignore[misc]
    """Ignite's ``ModelCheckpoint`` for sharded state, with its arguments and file names. Attach it on every rank.

    It writes one file for each checkpoint, and protects it as ``Checkpoint`` does. To go on with a run, give a file to
    ``load_objects``.

    Examples:
        .. code-block:: python

            best = ModelCheckpoint("runs/a", "best", score_name="accuracy", n_saved=2)
            evaluator.add_event_handler(Events.COMPLETED, best, {"model": model})
    """

    def __init__(
        self,
        dirname: str | Path,
        filename_prefix: str = "",
        score_function: Callable[[Engine], int | float] | None = None,
        score_name: str | None = None,
        n_saved: int | None = 1,
        atomic: bool = True,
        require_empty: bool = True,
        create_dir: bool = True,
        global_step_transform: _ignite.Handler | None = None,
        filename_pattern: str | None = None,
        include_self: bool = False,
        greater_or_equal: bool = False,
        save_on_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        if "://" in str(dirname):
            raise ValueError("ModelCheckpoint writes to a local folder. For a URL, use Checkpoint with a ShardedSaver.")
        _ignite.set_up_distributed()
        saver = DiskSaver(dirname, atomic, create_dir, require_empty, save_on_rank, **kwargs)
        super().__init__(
            to_save={},
            save_handler=saver,
            filename_prefix=filename_prefix,
            score_function=score_function,
            score_name=score_name,
            n_saved=n_saved,
            global_step_transform=global_step_transform,
            filename_pattern=filename_pattern,
            include_self=include_self,
            greater_or_equal=greater_or_equal,
        )
        # The first call may come in mid-epoch, which is too late to see how that epoch was shuffled.
        self.__signature__ = _ignite.AttachmentSignature.of(self.__call__, _follow_objects_among)

    def __call__(self, engine: Engine, to_save: StateDict) -> None:  # type: ignore[override]
        if len(to_save) == 0:
            raise RuntimeError("No objects to checkpoint found. Give them as in {'model': model}.")
        _ignite.check_objects(to_save, "state_dict")
        self.to_save = to_save
        super().__call__(engine)


def _follow_objects_among(arguments: list[object]) -> None:
    """Follow the run of the objects with which a handler is added to an engine."""
    for argument in arguments:
        if isinstance(argument, Mapping):
            follow_run(with_held_objects(argument))
